/* The type table. The C predicates, the CUDA constants and Python's codes all come from it, and
 * nothing depends on the order of softdot_dtype. */
#ifndef SOFTDOT_BACKENDS_DTYPES_H
#define SOFTDOT_BACKENDS_DTYPES_H

#include "backends/arithmetic.h"
#include "softdot.h"

typedef enum sd_kind {
    SD_KIND_FLOAT,
    SD_KIND_INTEGER,
    SD_KIND_BOOL,
    SD_KIND_SCALE,
    SD_KIND_MX,       /* as the OCP standard packs it */
    SD_KIND_UNPACKED, /* an MX element in each byte */
    SD_KIND_GGUF,     /* MX blocks that include their scale */
    SD_KIND_NVFP4,
    SD_KIND_FP8 /* whose blocks are a multiple of the table's, with scales of several types */
} sd_kind;

/* `bits` are those that an element takes in memory, and `element` is the type whose codes it holds.
 * `block` elements share one scale of type `scale`. Floats may have scales too, and GGUF's are not
 * a tensor of their own. `arg` goes to each X unchanged. */
// clang-format off
#define SD_DTYPES(X, arg) \
    /*     type           name             kind      bits element block scale */ \
    X(arg, F32,           "f32",           FLOAT,    32,  F32,    32,   E8M0) \
    X(arg, F16,           "f16",           FLOAT,    16,  F16,    32,   E8M0) \
    X(arg, BF16,          "bf16",          FLOAT,    16,  BF16,   32,   E8M0) \
    X(arg, F64,           "f64",           FLOAT,    64,  F64,    1,    NONE) \
    X(arg, E4M3,          "e4m3",          MX,       8,   E4M3,   32,   E8M0) \
    X(arg, E5M2,          "e5m2",          MX,       8,   E5M2,   32,   E8M0) \
    X(arg, E3M2,          "e3m2",          MX,       6,   E3M2,   32,   E8M0) \
    X(arg, E2M3,          "e2m3",          MX,       6,   E2M3,   32,   E8M0) \
    X(arg, E2M1,          "e2m1",          MX,       4,   E2M1,   32,   E8M0) \
    X(arg, INT8,          "int8",          MX,       8,   INT8,   32,   E8M0) \
    X(arg, E8M0,          "e8m0",          SCALE,    8,   E8M0,   1,    NONE) \
    X(arg, BOOL,          "bool",          BOOL,     8,   BOOL,   1,    NONE) \
    X(arg, E3M2_UNPACKED, "e3m2_unpacked", UNPACKED, 8,   E3M2,   32,   E8M0) \
    X(arg, E2M3_UNPACKED, "e2m3_unpacked", UNPACKED, 8,   E2M3,   32,   E8M0) \
    X(arg, E2M1_UNPACKED, "e2m1_unpacked", UNPACKED, 8,   E2M1,   32,   E8M0) \
    X(arg, E2M1_GGUF,     "e2m1_gguf",     GGUF,     4,   E2M1,   32,   NONE) \
    X(arg, NVFP4,         "nvfp4",         NVFP4,    4,   E2M1,   16,   E4M3) \
    X(arg, FP8,           "fp8",           FP8,      8,   E4M3,   32,   F32) \
    X(arg, I32,           "i32",           INTEGER,  32,  I32,    1,    NONE) \
    X(arg, I64,           "i64",           INTEGER,  64,  I64,    1,    NONE)
// clang-format on

#define SOFTDOT_NONE ((softdot_dtype)0)

/* ---- Sets of types, as bits ---- */

#define SD_DTYPE_LIMIT 32 /* every type is below it */
#define SD_TYPE(dtype) (1U << (dtype))
// NOLINTNEXTLINE(bugprone-macro-parentheses): each use is a term of one union
#define SD_IF_KIND(wanted, type, name, kind, ...) | (SD_KIND_##kind == (wanted)) << SOFTDOT_##type
#define SD_TYPES_OF(kind) ((unsigned)(0 SD_DTYPES(SD_IF_KIND, kind)))

/* The floats that are computed in f32. */
#define SD_FLOAT_TYPES (SD_TYPES_OF(SD_KIND_FLOAT) & ~SD_TYPE(SOFTDOT_F64))
#define SD_OTHER_STORAGE_TYPES                                                                     \
    (SD_TYPES_OF(SD_KIND_UNPACKED) | SD_TYPES_OF(SD_KIND_GGUF) | SD_TYPES_OF(SD_KIND_NVFP4) |      \
     SD_TYPES_OF(SD_KIND_FP8))
#define SD_QUANTIZED_TYPES (SD_TYPES_OF(SD_KIND_MX) | SD_OTHER_STORAGE_TYPES)

SD_CONSTEXPR bool sd_is_among(softdot_dtype dtype, unsigned types) {
    return (unsigned)dtype < SD_DTYPE_LIMIT && (types >> dtype & 1);
}

SD_CONSTEXPR bool sd_is_mx(softdot_dtype dtype) {
    return sd_is_among(dtype, SD_TYPES_OF(SD_KIND_MX));
}

SD_CONSTEXPR bool sd_is_unpacked(softdot_dtype dtype) {
    return sd_is_among(dtype, SD_TYPES_OF(SD_KIND_UNPACKED));
}

/* Whether it is quantised, but not plain MX. */
SD_CONSTEXPR bool sd_is_other_storage(softdot_dtype dtype) {
    return sd_is_among(dtype, SD_OTHER_STORAGE_TYPES);
}

SD_CONSTEXPR bool sd_is_quantized(softdot_dtype dtype) {
    return sd_is_among(dtype, SD_QUANTIZED_TYPES);
}

/* Whether one element is one number, with no need of a scale. */
SD_CONSTEXPR bool sd_is_number(softdot_dtype dtype) {
    return sd_is_among(dtype, SD_TYPES_OF(SD_KIND_FLOAT) | SD_TYPES_OF(SD_KIND_INTEGER));
}

/* ---- The columns. A value that is no type gives 0 or NULL. ---- */

#define SD_NAME_OF(name, kind, bits, element, block, scale) name
#define SD_BITS_OF(name, kind, bits, element, block, scale) bits
#define SD_ELEMENT_OF(name, kind, bits, element, block, scale) SOFTDOT_##element
#define SD_BLOCK_OF(name, kind, bits, element, block, scale) block
#define SD_SCALE_OF(name, kind, bits, element, block, scale) SOFTDOT_##scale
#define SD_CASE(column, type, ...)                                                                 \
    case SOFTDOT_##type:                                                                           \
        return column(__VA_ARGS__);
#define SD_COLUMN(result, function, column)                                                        \
    SD_CONSTEXPR result function(softdot_dtype dtype) {                                            \
        switch (dtype) { SD_DTYPES(SD_CASE, column) }                                              \
        return (result)0;                                                                          \
    }

// NOLINTBEGIN(bugprone-branch-clone): types share values
SD_COLUMN(const char *, sd_dtype_name, SD_NAME_OF)
SD_COLUMN(int, sd_dtype_bits, SD_BITS_OF)
SD_COLUMN(softdot_dtype, sd_element_type, SD_ELEMENT_OF)
SD_COLUMN(int, sd_block_size, SD_BLOCK_OF)
SD_COLUMN(softdot_dtype, sd_scale_type, SD_SCALE_OF)
// NOLINTEND(bugprone-branch-clone)

/* ---- Sizes ---- */

/* The bytes in the unit that strides count: one element, or one byte of a packed type. */
SD_CONSTEXPR int sd_unit_bytes(softdot_dtype dtype) {
    return (sd_dtype_bits(dtype) + 7) / 8;
}

/* The units that `count` elements take, from the start of a row or block. */
SD_INLINE int64_t sd_units(softdot_dtype dtype, int64_t count) {
    if (dtype == SOFTDOT_E2M1_GGUF)
        return SOFTDOT_MX_SCALES(count) * (1 + SOFTDOT_MX_BLOCK / 2);
    const int bits = sd_dtype_bits(dtype);
    return bits >= 8 ? count : (count * bits + 7) / 8;
}

/* The scales of an operand row's first `count` elements. */
SD_INLINE int64_t sd_scale_count(softdot_dtype dtype, int64_t count) {
    return sd_block_size(dtype) == SOFTDOT_NVFP4_BLOCK ? SOFTDOT_NVFP4_SCALES(count)
                                                       : SOFTDOT_MX_SCALES(count);
}

#endif
