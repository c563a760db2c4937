"""The firewall that belongs to the application.

    firewall = alfwrapper.attach(sock, allow=["private"], rate="10/s")
    firewall.deny("10.9.0.7", seconds=600)

The names in __all__ are the whole Python interface, and docs/programming.md describes them. Submodules are internal.
"""

__version__ = "0.3.0"
__all__ = ["Error", "Firewall", "attach"]

# Every command imports this file, and the knock client also runs where Linux does not. So the names are imported
# on first use. Type checkers take this flag to be true, and importing it from `typing` would take time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .api import Firewall, attach
    from .errors import Error
else:

    def __getattr__(name):
        if name == "Error":
            from . import errors as module
        elif name in __all__:
            from . import api as module
        else:
            raise AttributeError(f"module 'alfwrapper' has no attribute {name!r}")
        return getattr(module, name)
