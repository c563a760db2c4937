"""The few kernel headers that BCC asks for and the usual C ones, so that none need be installed."""

_TYPES = "".join(
    f"typedef unsigned {c} __u{bits}, u{bits}, uint{bits}_t, __be{bits}, __le{bits};\n"
    f"typedef signed {c} __s{bits}, s{bits}, int{bits}_t;\n"
    for bits, c in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
)

_LIMITS = "".join(
    f"#define INT{bits}_MAX {2 ** (bits - 1) - 1}{suffix}\n#define INT{bits}_MIN (-INT{bits}_MAX - 1)\n"
    f"#define UINT{bits}_MAX {2**bits - 1}{unsigned}{suffix}\n"
    f"#define INT{bits}_C(n) n{'##' + suffix if suffix else ''}\n"
    f"#define UINT{bits}_C(n) n{'##' + unsigned + suffix if unsigned else ''}\n"
    for bits, unsigned, suffix in ((8, "", ""), (16, "", ""), (32, "U", ""), (64, "U", "LL"))
)

# The types that these usually declare are in kconfig.h, which every filter gets.
C_HEADERS = {
    "stdbool.h": "",
    "stdint.h": f"#pragma once\ntypedef long intptr_t;\n{_LIMITS}",
    "stddef.h": "typedef long ptrdiff_t;\n#ifndef offsetof\n#define offsetof __builtin_offsetof\n#endif\n",
}

KERNEL_TREE = {
    **{f"include/{name}": text for name, text in C_HEADERS.items()},
    "include/linux/kconfig.h": _TYPES
    + """
#define CONFIG_BPF_SYSCALL 1
typedef __u32 __wsum;
typedef __u16 __sum16;
typedef unsigned long size_t, uintptr_t;
typedef _Bool bool;
enum { false, true };
#define NULL ((void *)0)
#define __aligned_u64 __u64 __attribute__((aligned(8)))
#define __always_inline inline __attribute__((always_inline))
""",
    "include/linux/version.h": """
#define KERNEL_VERSION(a, b, c) (((a) << 16) + ((b) << 8) + (c))
#define LINUX_VERSION_CODE KERNEL_VERSION(6, 1, 0)
""",
    "include/asm/page.h": "#define PAGE_SIZE 4096\n",
    **{f"include/linux/{name}.h": "" for name in ("log2", "types", "bpf_common")},
    **{f"include/uapi/linux/{name}.h": "" for name in ("bpf", "if_packet", "if_ether")},
}
