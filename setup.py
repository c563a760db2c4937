from setuptools import find_packages, setup

with open("alfwrapper/__init__.py") as source:
    version = source.read().split('__version__ = "')[1].split('"')[0]

setup(
    name="alfwrapper",
    version=version,
    description="The firewall that belongs to the application",
    python_requires=">=3.9",
    # BCC comes from the distribution. The package called "bcc" on PyPI is something else.
    install_requires=[],
    packages=[*find_packages(include=["alfwrapper*"]), "alfwrapper.filters", "alfwrapper.units"],
    package_dir={"alfwrapper.filters": "filters", "alfwrapper.units": "units"},
    package_data={"alfwrapper.filters": ["*.c", "*.h", "*/*.h"], "alfwrapper.units": ["*.*", "*/*.*"]},
    entry_points={"console_scripts": ["alfwrapper = alfwrapper.cli:main"]},
)
