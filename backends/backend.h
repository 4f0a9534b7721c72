/* The seam between the API and the code that computes. */
#ifndef SOFTDOT_BACKENDS_BACKEND_H
#define SOFTDOT_BACKENDS_BACKEND_H

#include "backends/problem.h"

#define SD_MAX_DEVICES 32 /* of one backend */
#define SD_ALIGNMENT 256  /* of allocations, and of the workspace that `run` receives */

#define SD_CHAIN_BYTES (INT64_C(512) << 20)

/* The CPU's levels. On one architecture, each includes those before it. */
typedef enum sd_isa {
    SD_ISA_PORTABLE,
    SD_ISA_NEON,
    SD_ISA_NEON_DOT,
    SD_ISA_AVX2,
    SD_ISA_AVX512,
    SD_ISA_AVX512_VNNI,
    SD_ISA_AVX512_BF16,
    SD_ISA_AMX,
    SD_ISA_ANY /* no cap */
} sd_isa;

static inline const char *sd_isa_name(sd_isa isa) {
    static const char *const names[] = {"portable", "neon",        "neon_dot",    "avx2",
                                        "avx512",   "avx512_vnni", "avx512_bf16", "amx"};
    return names[isa];
}

typedef struct sd_caps {
    sd_isa max_isa;
    int max_arch; /* 80 or 90 */
    bool cublas;  /* may be used */
    int threads;  /* 0 lets the backend choose */
} sd_caps;

/* The first member of each backend's own device struct. */
typedef struct sd_device {
    const struct sd_backend *backend;
    int index;
    const char *level; /* this and the description are known after the backend's `describe` */
    char description[192];
    int threads;          /* of the host; 0 for other devices */
    int64_t buffer_bytes; /* the size of a buffer through which one problem feeds the next */
    int64_t chain_bytes;  /* the workspace within which a chain must stay */
} sd_device;

typedef struct sd_plan {
    const char *kernel;
    const char *fallback; /* as in softdot_plan */
    size_t workspace_bytes;
    _Alignas(int64_t) unsigned char detail[320]; /* the backend's own plan */
} sd_plan;

typedef struct sd_scratch {
    void *memory; /* aligned to SD_ALIGNMENT */
    void *block;  /* the backend's own record of it */
} sd_scratch;

/* A function that fails has called sd_fail. */
typedef struct sd_backend {
    /* How many devices there are. If none, writes to `why` whether the driver or the machine is
     * the cause. */
    int (*count)(char *why, size_t why_size);
    softdot_status (*open)(int index, const sd_caps *caps, sd_device **device);
    void (*close)(sd_device *device);
    /* Does the part of opening that an idle device should be spared. NULL if there is none. */
    void (*describe)(sd_device *device);
    /* The device whose memory this is, or -1. NULL for the host, which has all other memory. */
    int (*locate)(const void *pointer);

    softdot_status (*alloc)(sd_device *device, size_t bytes, void **memory);
    softdot_status (*free)(sd_device *device, void *memory);
    softdot_status (*copy)(sd_device *device, void *to, const void *from, size_t bytes,
                           void *stream);
    softdot_status (*set_byte)(sd_device *device, char *to, uint8_t value,
                               void *stream); /* queued */
    softdot_status (*synchronize)(sd_device *device, void *stream);

    /* The memory serves the work that is queued on `stream` between these two. */
    softdot_status (*take_scratch)(sd_device *device, size_t bytes, void *stream,
                                   sd_scratch *scratch);
    softdot_status (*return_scratch)(sd_device *device, sd_scratch scratch, void *stream);

    /* Every problem has a plan, unless the device cannot be used at all. Planning touches no data.
     */
    softdot_status (*plan)(sd_device *device, const sd_problem *problem, void *stream,
                           sd_plan *plan);
    /* `workspace` holds the plan's bytes. A backend that has to depart from the plan changes its
     * kernel and fallback. */
    softdot_status (*run)(sd_device *device, const sd_problem *problem, sd_plan *plan, void *stream,
                          void *workspace);
} sd_backend;

static inline const sd_device *sd_described(sd_device *device) {
    if (device->backend->describe)
        device->backend->describe(device);
    return device;
}

#endif
