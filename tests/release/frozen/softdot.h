/* softdot.h of the first release, without its comments. Do not edit it. */
#ifndef SOFTDOT_H
#define SOFTDOT_H

#include <stddef.h>
#include <stdint.h>

#define SOFTDOT_VERSION_MAJOR 1
#define SOFTDOT_VERSION_MINOR 0
#define SOFTDOT_VERSION_PATCH 0

#if defined(__GNUC__)
#define SOFTDOT_API __attribute__((visibility("default")))
#else
#define SOFTDOT_API
#endif

#if defined(__GNUC__) && __GNUC__ >= 11 && !defined(__clang__) && !defined(__EDG__)
#define SOFTDOT_FIRST_UNREAD __attribute__((access(none, 1)))
#define SOFTDOT_BOTH_UNREAD __attribute__((access(none, 1), access(none, 2)))
#else
#define SOFTDOT_FIRST_UNREAD
#define SOFTDOT_BOTH_UNREAD
#endif

#ifdef __cplusplus
extern "C" {
#endif

SOFTDOT_API const char *softdot_version(void);

typedef enum softdot_status {
    SOFTDOT_OK = 0,
    SOFTDOT_ERROR_ARGUMENT = 1,
    SOFTDOT_ERROR_DTYPE = 2,
    SOFTDOT_ERROR_LOCATION = 3,
    SOFTDOT_ERROR_UNAVAILABLE = 4,
    SOFTDOT_ERROR_OUT_OF_MEMORY = 5,
    SOFTDOT_ERROR_DEVICE = 6
} softdot_status;

SOFTDOT_API const char *softdot_last_error(void);

typedef struct softdot_context softdot_context;

typedef struct softdot_context_options {
    size_t size;
    const char *max_isa;
    const char *max_arch;
    int64_t threads;
} softdot_context_options;

#define SOFTDOT_CONTEXT_OPTIONS_INIT                                                               \
    { sizeof(softdot_context_options), NULL, NULL, 0 }

SOFTDOT_API softdot_status softdot_create(const char *backend,
                                          const softdot_context_options *options,
                                          softdot_context **ctx);

SOFTDOT_API void softdot_destroy(softdot_context *ctx);

SOFTDOT_API const char *softdot_describe(const softdot_context *ctx);

SOFTDOT_API int softdot_thread_count(const softdot_context *ctx);

SOFTDOT_API int softdot_device_count(void);
SOFTDOT_API const char *softdot_device_name(int index);

typedef enum softdot_dtype {
    SOFTDOT_F32 = 1,
    SOFTDOT_F16 = 2,
    SOFTDOT_BF16 = 3,
    SOFTDOT_F64 = 4,
    SOFTDOT_E4M3 = 5,
    SOFTDOT_E5M2 = 6,
    SOFTDOT_E3M2 = 7,
    SOFTDOT_E2M3 = 8,
    SOFTDOT_E2M1 = 9,
    SOFTDOT_INT8 = 10,
    SOFTDOT_E8M0 = 11,
    SOFTDOT_BOOL = 12,
    SOFTDOT_E3M2_UNPACKED = 13,
    SOFTDOT_E2M3_UNPACKED = 14,
    SOFTDOT_E2M1_UNPACKED = 15,
    SOFTDOT_E2M1_GGUF = 16,
    SOFTDOT_NVFP4 = 17
} softdot_dtype;

#define SOFTDOT_MAX_RANK 8

typedef struct softdot_tensor {
    void *data;
    softdot_dtype dtype;
    int32_t rank;
    int64_t shape[SOFTDOT_MAX_RANK];
    int64_t strides[SOFTDOT_MAX_RANK];
} softdot_tensor;

SOFTDOT_API size_t softdot_row_bytes(softdot_dtype dtype, int64_t length);

SOFTDOT_FIRST_UNREAD
SOFTDOT_API softdot_tensor softdot_contiguous(const void *data, softdot_dtype dtype, int rank,
                                              const int64_t *shape);

SOFTDOT_FIRST_UNREAD
SOFTDOT_API softdot_tensor softdot_matrix(const void *data, softdot_dtype dtype, int64_t rows,
                                          int64_t cols);

typedef struct softdot_plan {
    size_t size;
    const char *backend;
    const char *level;
    const char *kernel;
    size_t workspace_bytes;
} softdot_plan;

#define SOFTDOT_PLAN_INIT                                                                          \
    { sizeof(softdot_plan), NULL, NULL, NULL, 0 }

typedef struct softdot_exec {
    size_t size;
    void *stream;
    void *workspace;
    size_t workspace_bytes;
    softdot_plan *dry_run;
} softdot_exec;

#define SOFTDOT_EXEC_INIT                                                                          \
    { sizeof(softdot_exec), NULL, NULL, 0, NULL }

typedef enum softdot_empty_rows {
    SOFTDOT_EMPTY_ROWS_NAN = 0,
    SOFTDOT_EMPTY_ROWS_ZERO = 1
} softdot_empty_rows;

typedef struct softdot_softmax_options {
    size_t size;
    int32_t axis;
    int32_t log;
    double scale;
    const softdot_tensor *bias;
    const softdot_tensor *mask;
    int32_t causal;
    int32_t empty_rows;
    int64_t reproducible;
} softdot_softmax_options;

#define SOFTDOT_SOFTMAX_OPTIONS_INIT                                                               \
    { sizeof(softdot_softmax_options), -1, 0, 1.0, NULL, NULL, 0, SOFTDOT_EMPTY_ROWS_NAN, 0 }

SOFTDOT_API softdot_status softdot_softmax(const softdot_context *ctx, const softdot_tensor *x,
                                           const softdot_tensor *y,
                                           const softdot_softmax_options *options,
                                           const softdot_exec *exec);

SOFTDOT_API softdot_status softdot_softmax_backward(
    const softdot_context *ctx, const softdot_tensor *y, const softdot_tensor *dy,
    const softdot_tensor *dx, const softdot_softmax_options *options, const softdot_exec *exec);

SOFTDOT_API softdot_status softdot_softmax_stats(const softdot_context *ctx,
                                                 const softdot_tensor *x, const softdot_tensor *max,
                                                 const softdot_tensor *sum,
                                                 const softdot_softmax_options *options,
                                                 const softdot_exec *exec);

SOFTDOT_API softdot_status softdot_softmax_finish(
    const softdot_context *ctx, const softdot_tensor *x, const softdot_tensor *max,
    const softdot_tensor *sum, const softdot_tensor *y, const softdot_softmax_options *options,
    const softdot_exec *exec);

SOFTDOT_API softdot_status softdot_softmax_backward_stats(
    const softdot_context *ctx, const softdot_tensor *y, const softdot_tensor *dy,
    const softdot_tensor *sum, const softdot_softmax_options *options, const softdot_exec *exec);

SOFTDOT_API softdot_status softdot_softmax_backward_finish(
    const softdot_context *ctx, const softdot_tensor *y, const softdot_tensor *dy,
    const softdot_tensor *sum, const softdot_tensor *dx, const softdot_softmax_options *options,
    const softdot_exec *exec);

#define SOFTDOT_MX_BLOCK 32
#define SOFTDOT_MX_SCALES(k) ((k) / SOFTDOT_MX_BLOCK + ((k) % SOFTDOT_MX_BLOCK != 0))
#define SOFTDOT_NVFP4_BLOCK 16
#define SOFTDOT_NVFP4_SCALES(k) ((k) / SOFTDOT_NVFP4_BLOCK + ((k) % SOFTDOT_NVFP4_BLOCK != 0))

typedef enum softdot_scale_layout {
    SOFTDOT_SCALES_PLAIN = 0,
    SOFTDOT_SCALES_SWIZZLED = 1
} softdot_scale_layout;

typedef struct softdot_operand {
    size_t size;
    softdot_tensor elements;
    softdot_tensor scales;
    int64_t scale_layout;
    softdot_tensor tensor_scale;
} softdot_operand;

#define SOFTDOT_NO_TENSOR                                                                          \
    {                                                                                              \
        NULL, (softdot_dtype)0, 0, {0}, {                                                          \
            0                                                                                      \
        }                                                                                          \
    }
#define SOFTDOT_OPERAND_INIT                                                                       \
    {                                                                                              \
        sizeof(softdot_operand), SOFTDOT_NO_TENSOR, SOFTDOT_NO_TENSOR, SOFTDOT_SCALES_PLAIN,       \
            SOFTDOT_NO_TENSOR                                                                      \
    }

SOFTDOT_BOTH_UNREAD
static inline softdot_operand softdot_operand_matrix(const void *elements, const void *scales,
                                                     softdot_dtype dtype, int64_t rows, int64_t k) {
    softdot_operand operand = SOFTDOT_OPERAND_INIT;
    operand.elements = softdot_matrix(elements, dtype, rows, k);
    if (scales != NULL)
        operand.scales = dtype == SOFTDOT_NVFP4
                             ? softdot_matrix(scales, SOFTDOT_E4M3, rows, SOFTDOT_NVFP4_SCALES(k))
                             : softdot_matrix(scales, SOFTDOT_E8M0, rows, SOFTDOT_MX_SCALES(k));
    return operand;
}

#define SOFTDOT_SWIZZLED_BYTES(rows, columns) (((rows) + 127) / 128 * (((columns) + 3) / 4) * 512)

SOFTDOT_BOTH_UNREAD
static inline softdot_operand softdot_operand_swizzled(const void *elements, const void *scales,
                                                       softdot_dtype dtype, int64_t rows,
                                                       int64_t k) {
    softdot_operand operand = softdot_operand_matrix(elements, scales, dtype, rows, k);
    operand.scale_layout = SOFTDOT_SCALES_SWIZZLED;
    if (scales != NULL)
        operand.scales =
            softdot_matrix(scales, operand.scales.dtype, rows / 128 + (rows % 128 != 0),
                           SOFTDOT_SWIZZLED_BYTES(1, operand.scales.shape[1]));
    return operand;
}

typedef enum softdot_rounding {
    SOFTDOT_ROUNDING_FLOOR = 0,
    SOFTDOT_ROUNDING_RCEIL = 1
} softdot_rounding;

typedef struct softdot_quantize_options {
    size_t size;
    int32_t rounding;
    int32_t keep_tensor_scale;
} softdot_quantize_options;

#define SOFTDOT_QUANTIZE_OPTIONS_INIT                                                              \
    { sizeof(softdot_quantize_options), SOFTDOT_ROUNDING_FLOOR, 0 }

SOFTDOT_API softdot_status softdot_quantize(const softdot_context *ctx, const softdot_tensor *x,
                                            const softdot_operand *q,
                                            const softdot_quantize_options *options,
                                            const softdot_exec *exec);

typedef struct softdot_dequantize_options {
    size_t size;
} softdot_dequantize_options;

#define SOFTDOT_DEQUANTIZE_OPTIONS_INIT                                                            \
    { sizeof(softdot_dequantize_options) }

SOFTDOT_API softdot_status softdot_dequantize(const softdot_context *ctx, const softdot_operand *q,
                                              const softdot_tensor *x,
                                              const softdot_dequantize_options *options,
                                              const softdot_exec *exec);

typedef enum softdot_precision {
    SOFTDOT_PRECISION_EXACT = 0,
    SOFTDOT_PRECISION_FAST = 1
} softdot_precision;

typedef struct softdot_scaled_dot_options {
    size_t size;
    int64_t precision;
} softdot_scaled_dot_options;

#define SOFTDOT_SCALED_DOT_OPTIONS_INIT                                                            \
    { sizeof(softdot_scaled_dot_options), SOFTDOT_PRECISION_EXACT }

SOFTDOT_API softdot_status softdot_scaled_dot(const softdot_context *ctx, const softdot_operand *a,
                                              const softdot_operand *b, const softdot_tensor *c,
                                              const softdot_scaled_dot_options *options,
                                              const softdot_exec *exec);

SOFTDOT_API softdot_status softdot_alloc(const softdot_context *ctx, size_t bytes, void **memory);

SOFTDOT_API softdot_status softdot_free(const softdot_context *ctx, void *memory);

SOFTDOT_API softdot_status softdot_copy(const softdot_context *ctx, void *to, const void *from,
                                        size_t bytes, void *stream);

SOFTDOT_API softdot_status softdot_synchronize(const softdot_context *ctx, void *stream);

#ifdef __cplusplus
}
#endif

#undef SOFTDOT_FIRST_UNREAD
#undef SOFTDOT_BOTH_UNREAD

#endif
