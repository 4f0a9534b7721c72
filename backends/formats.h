/* Element formats, one value at a time. Host and device code share these definitions, which is
 * what makes quantised bytes identical on every backend. */
#ifndef SOFTDOT_BACKENDS_FORMATS_H
#define SOFTDOT_BACKENDS_FORMATS_H

#include "backends/dtypes.h"

#define SD_SCALE_ONE 127
#define SD_SCALE_NAN 255

/* ---- 16-bit floats ---- */

SD_INLINE float sd_from_bf16(uint32_t code) {
    return sd_float(code << 16);
}

SD_INLINE uint16_t sd_to_bf16(float value) {
    const uint32_t bits = sd_bits(value);
    const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return (uint16_t)(((bits & ~SD_F32_SIGN) > SD_F32_INF ? bits | SD_F32_NAN : rounded) >> 16);
}

/* The magnitude of a finite code with `mantissa` fraction bits and exponent bias `bias`. */
SD_INLINE float sd_decode_magnitude(uint32_t code, int mantissa, int bias) {
    /* Reading a subnormal as if it were normal gives (value + smallest normal) / 2. Undoing that
     * yields the smaller of the two numbers for subnormals, and the larger for normal codes. */
    const float normal = sd_float((code << (23 - mantissa)) + ((uint32_t)(127 - bias) << 23));
    const float subnormal = normal + normal - sd_float((uint32_t)(128 - bias) << 23);
    return subnormal < normal ? subnormal : normal;
}

/* The code nearest to the non-negative f32 with these `bits`, ties to even; it must be in range. */
SD_INLINE uint32_t sd_encode_magnitude(uint32_t bits, int mantissa, int bias) {
    /* Adding a power of two whose last place is the format's step at this magnitude makes the
     * FPU do the rounding, and leaves the number of steps in the sum's low bits. */
    const int32_t lowest = 128 - bias, own = (int32_t)(bits >> 23);
    const int32_t exponent = own > lowest ? own : lowest;
    const uint32_t anchor = (uint32_t)(exponent + 23 - mantissa) << 23;
    const uint32_t steps = sd_bits(sd_float(bits) + sd_float(anchor)) - anchor;
    return steps + ((uint32_t)(exponent - lowest) << mantissa);
}

SD_INLINE float sd_from_f16(uint32_t code) {
    const uint32_t magnitude = code & 0x7FFF;
    const uint32_t special = magnitude >= 0x7C00 ? SD_F32_INF : 0;
    return sd_float(sd_bits(sd_decode_magnitude(magnitude, 10, 15)) | special |
                    (code & 0x8000) << 16);
}

SD_INLINE uint16_t sd_to_f16(float value) {
    const uint32_t bits = sd_bits(value) & ~SD_F32_SIGN;
    const uint32_t overflow = 0x47800000; /* 65536, which encodes as infinity */
    const uint32_t code = sd_encode_magnitude(bits < overflow ? bits : overflow, 10, 15);
    return (uint16_t)(code | (bits > SD_F32_INF ? 0x200 : 0) | (sd_bits(value) >> 16 & 0x8000));
}

/* Element `index` of an F32, F16 or BF16 array. */
SD_INLINE float sd_load(softdot_dtype dtype, const void *data, int64_t index) {
    if (dtype == SOFTDOT_F32)
        return ((const float *)data)[index];
    const uint16_t code = ((const uint16_t *)data)[index];
    return dtype == SOFTDOT_F16 ? sd_from_f16(code) : sd_from_bf16(code);
}

SD_INLINE void sd_store(softdot_dtype dtype, void *data, int64_t index, float value) {
    if (dtype == SOFTDOT_F32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] = dtype == SOFTDOT_F16 ? sd_to_f16(value) : sd_to_bf16(value);
}

/* Of I32 or I64. */
SD_INLINE int64_t sd_load_integer(softdot_dtype dtype, const void *from) {
    return dtype == SOFTDOT_I32 ? *(const int32_t *)from : *(const int64_t *)from;
}

/* ---- MX formats ---- */

typedef struct sd_format {
    int bits, mantissa, bias;
    int emax; /* the exponent of `largest` */
    float largest;
} sd_format;

/* In sign and magnitude, INT8 is a float with one exponent bit, so it shares the encoder. */
SD_INLINE sd_format sd_mx_format(softdot_dtype dtype) {
    const sd_format e4m3 = {8, 3, 7, 8, 448.0F}, e5m2 = {8, 2, 15, 15, 57344.0F};
    const sd_format e3m2 = {6, 2, 3, 4, 28.0F}, e2m3 = {6, 3, 1, 2, 7.5F};
    const sd_format e2m1 = {4, 1, 1, 2, 6.0F}, int8 = {8, 6, 1, 0, 127.0F / 64};
    switch (dtype) {
    case SOFTDOT_E4M3: return e4m3;
    case SOFTDOT_E5M2: return e5m2;
    case SOFTDOT_E3M2: return e3m2;
    case SOFTDOT_E2M3: return e2m3;
    case SOFTDOT_E2M1: return e2m1;
    default: return int8;
    }
}

/* Byte 0 is the subnormal 2^-127, which a shift alone would turn into zero. */
SD_INLINE float sd_scale_value(uint32_t byte) {
    return sd_float(byte << 23 | (byte == 0 || byte == SD_SCALE_NAN ? 1U << 22 : 0));
}

SD_INLINE float sd_decode(softdot_dtype dtype, uint32_t code) {
    if (dtype == SOFTDOT_INT8)
        return (float)(int8_t)code * (1.0F / 64);
    if (dtype == SOFTDOT_E5M2)
        return sd_from_f16(code << 8);
    const sd_format f = sd_mx_format(dtype);
    const uint32_t magnitude = code & ((1U << (f.bits - 1)) - 1);
    const uint32_t special = dtype == SOFTDOT_E4M3 && magnitude == 0x7F ? SD_F32_NAN : 0;
    return sd_float(sd_bits(sd_decode_magnitude(magnitude, f.mantissa, f.bias)) | special |
                    (code << (32 - f.bits) & SD_F32_SIGN));
}

/* The scale byte of a block. `amax` is the largest of its values' bits less the sign: comparing
 * bits keeps a NaN, which fmax would drop. */
SD_INLINE uint32_t sd_block_scale(softdot_dtype dtype, uint32_t amax, softdot_rounding rounding) {
    const sd_format f = sd_mx_format(dtype);
    /* Of the subnormals only those from 2^-127 up can reach a nonzero byte. This gives them an
     * exponent field of 0 and a normalised fraction. */
    const int32_t bits = amax < 1U << 23 ? (int32_t)(2 * amax) - (1 << 23) : (int32_t)amax;
    const uint32_t carry =
        (rounding == SOFTDOT_ROUNDING_RCEIL) * (0x7FFFFF - (sd_bits(f.largest) & 0x7FFFFF)) +
        (rounding == SOFTDOT_ROUNDING_EVEN) * (1U << (22 - f.mantissa));
    /* Only a NaN's sum wraps around. In 32 bits and without branches, this is vectorised. */
    const int32_t byte = ((int32_t)((uint32_t)bits + carry) >> 23) - f.emax;
    const uint32_t clamped = byte < 0 ? 0 : byte > 254 ? 254 : (uint32_t)byte;
    return clamped | (amax >= SD_F32_INF) * SD_SCALE_NAN;
}

/* The exponent of the first power of two that a type of floats cannot hold. */
SD_INLINE int sd_overflow_exponent(softdot_dtype plain) {
    return plain == SOFTDOT_F16 ? 16 : 128;
}

/* Only under this scale byte, which floor never gives, can a value round up to that power. */
SD_INLINE uint32_t sd_top_scale(softdot_dtype dtype, softdot_dtype plain) {
    return (uint32_t)(SD_SCALE_ONE + sd_overflow_exponent(plain) - sd_mx_format(dtype).emax);
}

/* Under the top scale, the largest value that the type still holds. */
SD_INLINE float sd_top_value(softdot_dtype dtype, softdot_dtype plain) {
    const int steps = sd_mx_format(dtype).mantissa + (dtype != SOFTDOT_INT8);
    return sd_float(((uint32_t)(127 + sd_overflow_exponent(plain)) << 23) - (1U << (24 - steps)));
}

/* The code of `value` in a block whose scale byte is `scale`. */
SD_INLINE uint32_t sd_encode(softdot_dtype dtype, float value, uint32_t scale) {
    const sd_format f = sd_mx_format(dtype);
    const uint32_t scaled = sd_bits(value * sd_scale_value((254 - scale) & 0xFF));
    const int32_t bits = (int32_t)(scaled & ~SD_F32_SIGN), largest = (int32_t)sd_bits(f.largest);
    const uint32_t magnitude =
        sd_encode_magnitude((uint32_t)(bits < largest ? bits : largest), f.mantissa, f.bias);
    const uint32_t sign = scaled >> 31;
    const uint32_t code = dtype == SOFTDOT_INT8 ? ((magnitude ^ -sign) + sign) & 0xFF
                                                : magnitude | sign << (f.bits - 1);
    return code & (scale == SD_SCALE_NAN ? 0 : 0xFF);
}

#endif
