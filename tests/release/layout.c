/* The numbers and types that an old binary has built in. */
#include "tests/release/client.h"

#define IS(expression, value) _Static_assert((expression) == (value), #expression)
#define FIELD(type, name, offset, bytes)                                                           \
    _Static_assert(offsetof(type, name) == (offset) && sizeof(((type *)0)->name) == (bytes), #name)
#define FUNCTION(name, result, ...)                                                                \
    _Static_assert(_Generic(&(name), result(*)(__VA_ARGS__) : 1, default : 0), #name)

IS(SOFTDOT_OK, 0);
IS(SOFTDOT_ERROR_ARGUMENT, 1);
IS(SOFTDOT_ERROR_DTYPE, 2);
IS(SOFTDOT_ERROR_LOCATION, 3);
IS(SOFTDOT_ERROR_UNAVAILABLE, 4);
IS(SOFTDOT_ERROR_OUT_OF_MEMORY, 5);
IS(SOFTDOT_ERROR_DEVICE, 6);

IS(SOFTDOT_F32, 1);
IS(SOFTDOT_F16, 2);
IS(SOFTDOT_BF16, 3);
IS(SOFTDOT_F64, 4);
IS(SOFTDOT_E4M3, 5);
IS(SOFTDOT_E5M2, 6);
IS(SOFTDOT_E3M2, 7);
IS(SOFTDOT_E2M3, 8);
IS(SOFTDOT_E2M1, 9);
IS(SOFTDOT_INT8, 10);
IS(SOFTDOT_E8M0, 11);
IS(SOFTDOT_BOOL, 12);
IS(SOFTDOT_E3M2_UNPACKED, 13);
IS(SOFTDOT_E2M3_UNPACKED, 14);
IS(SOFTDOT_E2M1_UNPACKED, 15);
IS(SOFTDOT_E2M1_GGUF, 16);
IS(SOFTDOT_NVFP4, 17);

IS(SOFTDOT_EMPTY_ROWS_NAN, 0);
IS(SOFTDOT_EMPTY_ROWS_ZERO, 1);
IS(SOFTDOT_SCALES_PLAIN, 0);
IS(SOFTDOT_SCALES_SWIZZLED, 1);
IS(SOFTDOT_ROUNDING_FLOOR, 0);
IS(SOFTDOT_ROUNDING_RCEIL, 1);
IS(SOFTDOT_PRECISION_EXACT, 0);
IS(SOFTDOT_PRECISION_FAST, 1);

IS(SOFTDOT_MAX_RANK, 8);
IS(SOFTDOT_MX_BLOCK, 32);
IS(SOFTDOT_MX_SCALES(65), 3);
IS(SOFTDOT_NVFP4_BLOCK, 16);
IS(SOFTDOT_NVFP4_SCALES(65), 5);
IS(SOFTDOT_SWIZZLED_BYTES(129, 5), 2048);

#if UINTPTR_MAX == UINT64_MAX
// NOLINTBEGIN(bugprone-sizeof-expression): some fields are pointers to structs
IS(sizeof(softdot_tensor), 144);
FIELD(softdot_tensor, data, 0, 8);
FIELD(softdot_tensor, dtype, 8, 4);
FIELD(softdot_tensor, rank, 12, 4);
FIELD(softdot_tensor, shape, 16, 64);
FIELD(softdot_tensor, strides, 80, 64);

FIELD(softdot_context_options, size, 0, 8);
FIELD(softdot_context_options, max_isa, 8, 8);
FIELD(softdot_context_options, max_arch, 16, 8);
FIELD(softdot_context_options, threads, 24, 8);

FIELD(softdot_plan, size, 0, 8);
FIELD(softdot_plan, backend, 8, 8);
FIELD(softdot_plan, level, 16, 8);
FIELD(softdot_plan, kernel, 24, 8);
FIELD(softdot_plan, workspace_bytes, 32, 8);

FIELD(softdot_exec, size, 0, 8);
FIELD(softdot_exec, stream, 8, 8);
FIELD(softdot_exec, workspace, 16, 8);
FIELD(softdot_exec, workspace_bytes, 24, 8);
FIELD(softdot_exec, dry_run, 32, 8);

FIELD(softdot_softmax_options, size, 0, 8);
FIELD(softdot_softmax_options, axis, 8, 4);
FIELD(softdot_softmax_options, log, 12, 4);
FIELD(softdot_softmax_options, scale, 16, 8);
FIELD(softdot_softmax_options, bias, 24, 8);
FIELD(softdot_softmax_options, mask, 32, 8);
FIELD(softdot_softmax_options, causal, 40, 4);
FIELD(softdot_softmax_options, empty_rows, 44, 4);
FIELD(softdot_softmax_options, reproducible, 48, 8);

FIELD(softdot_operand, size, 0, 8);
FIELD(softdot_operand, elements, 8, 144);
FIELD(softdot_operand, scales, 152, 144);
FIELD(softdot_operand, scale_layout, 296, 8);
FIELD(softdot_operand, tensor_scale, 304, 144);

FIELD(softdot_quantize_options, size, 0, 8);
FIELD(softdot_quantize_options, rounding, 8, 4);
FIELD(softdot_quantize_options, keep_tensor_scale, 12, 4);

FIELD(softdot_dequantize_options, size, 0, 8);

FIELD(softdot_scaled_dot_options, size, 0, 8);
FIELD(softdot_scaled_dot_options, precision, 8, 8);
// NOLINTEND(bugprone-sizeof-expression)
#endif

typedef const softdot_context *context;
typedef const softdot_tensor *tensor;
typedef const softdot_operand *operand;
typedef const softdot_softmax_options *options;
typedef const softdot_exec *exec;
typedef softdot_status status;

FUNCTION(softdot_version, const char *, void);
FUNCTION(softdot_last_error, const char *, void);
FUNCTION(softdot_create, status, const char *, const softdot_context_options *, softdot_context **);
FUNCTION(softdot_destroy, void, softdot_context *);
FUNCTION(softdot_describe, const char *, context);
FUNCTION(softdot_thread_count, int, context);
FUNCTION(softdot_device_count, int, void);
FUNCTION(softdot_device_name, const char *, int);
FUNCTION(softdot_row_bytes, size_t, softdot_dtype, int64_t);
FUNCTION(softdot_contiguous, softdot_tensor, const void *, softdot_dtype, int, const int64_t *);
FUNCTION(softdot_matrix, softdot_tensor, const void *, softdot_dtype, int64_t, int64_t);
FUNCTION(softdot_softmax, status, context, tensor, tensor, options, exec);
FUNCTION(softdot_softmax_backward, status, context, tensor, tensor, tensor, options, exec);
FUNCTION(softdot_softmax_stats, status, context, tensor, tensor, tensor, options, exec);
FUNCTION(softdot_softmax_finish, status, context, tensor, tensor, tensor, tensor, options, exec);
FUNCTION(softdot_softmax_backward_stats, status, context, tensor, tensor, tensor, options, exec);
FUNCTION(softdot_softmax_backward_finish, status, context, tensor, tensor, tensor, tensor, options,
         exec);
FUNCTION(softdot_quantize, status, context, tensor, operand, const softdot_quantize_options *,
         exec);
FUNCTION(softdot_dequantize, status, context, operand, tensor, const softdot_dequantize_options *,
         exec);
FUNCTION(softdot_scaled_dot, status, context, operand, operand, tensor,
         const softdot_scaled_dot_options *, exec);
FUNCTION(softdot_alloc, status, context, size_t, void **);
FUNCTION(softdot_free, status, context, void *);
FUNCTION(softdot_copy, status, context, void *, const void *, size_t, void *);
FUNCTION(softdot_synchronize, status, context, void *);
