#include "tests/harness/oracle.h"

#include <math.h>
#include <string.h>

static const struct {
    int exponent_bits, mantissa_bits;
    int largest_code;
} floats[] = {
    [SOFTDOT_F16] = {5, 10, 0x7BFF}, [SOFTDOT_BF16] = {8, 7, 0x7F7F}, [SOFTDOT_E4M3] = {4, 3, 0x7E},
    [SOFTDOT_E5M2] = {5, 2, 0x7B},   [SOFTDOT_E3M2] = {3, 2, 0x1F},   [SOFTDOT_E2M3] = {2, 3, 0x1F},
    [SOFTDOT_E2M1] = {2, 1, 0x7},    [SOFTDOT_INT8] = {0, 0, 127},
};

static double power_of_two(int exponent) {
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int bias_of(softdot_dtype dtype) {
    return (1 << floats[dtype].exponent_bits) / 2 - 1;
}

static double work_out(softdot_dtype dtype, int code) {
    const int m = floats[dtype].mantissa_bits, width = floats[dtype].exponent_bits + m;
    const int magnitude = code % (1 << width), exponent = magnitude >> m,
              fraction = magnitude % (1 << m);
    const double sign = code >> width ? -1 : 1;
    if (magnitude > floats[dtype].largest_code)
        return fraction == 0 ? sign * INFINITY : NAN;
    if (exponent == 0)
        return sign * fraction * power_of_two(1 - bias_of(dtype) - m);
    return sign * (fraction + (1 << m)) * power_of_two(exponent - bias_of(dtype) - m);
}

/* Working every element out would take a fifth of the tests' time. */
static double values_of_halves[2][65536], values_of_bytes[SOFTDOT_INT8][256];

__attribute__((constructor)) static void tabulate(void) {
    for (int code = 0; code < 65536; code++)
        for (softdot_dtype dtype = SOFTDOT_F16; dtype <= SOFTDOT_BF16; dtype++)
            values_of_halves[dtype - SOFTDOT_F16][code] = work_out(dtype, code);
    for (int code = 0; code < 256; code++)
        for (softdot_dtype dtype = SOFTDOT_E4M3; dtype <= SOFTDOT_E2M1; dtype++)
            values_of_bytes[dtype][code] = work_out(dtype, code);
}

double oracle_decode(softdot_dtype dtype, uint64_t code) {
    dtype = dtype == SOFTDOT_FP8 ? SOFTDOT_E4M3 : dtype;
    const union {
        uint64_t code;
        double f64;
        float f32;
    } as = {code};
    switch (dtype) {
    case SOFTDOT_F64: return as.f64;
    case SOFTDOT_F32: return as.f32;
    case SOFTDOT_F16:
    case SOFTDOT_BF16: return values_of_halves[dtype - SOFTDOT_F16][code];
    case SOFTDOT_INT8: return ((double)code - (code < 128 ? 0 : 256)) / 64;
    case SOFTDOT_E8M0: return code == 255 ? NAN : power_of_two((int)code - 127);
    case SOFTDOT_E3M2_UNPACKED: return values_of_bytes[SOFTDOT_E3M2][code % 64];
    case SOFTDOT_E2M3_UNPACKED: return values_of_bytes[SOFTDOT_E2M3][code % 64];
    case SOFTDOT_E2M1_UNPACKED:
    case SOFTDOT_E2M1_GGUF:
    case SOFTDOT_NVFP4: return values_of_bytes[SOFTDOT_E2M1][code % 16];
    default: return values_of_bytes[dtype][code];
    }
}

double oracle_round(softdot_dtype dtype, double value) {
    if (dtype == SOFTDOT_F64 || !isfinite(value) || value == 0)
        return value;
    if (dtype == SOFTDOT_F32)
        return (float)value;
    const int exponent = ilogb(value), lowest = 1 - bias_of(dtype);
    const double step =
        power_of_two((exponent > lowest ? exponent : lowest) - floats[dtype].mantissa_bits);
    const double rounded = rint(value / step) * step;
    return fabs(rounded) >= power_of_two(bias_of(dtype) + 1) ? value * INFINITY : rounded;
}

bool oracle_accepts(softdot_dtype dtype, double actual, double exact, double bound) {
    if (!isfinite(exact))
        return isnan(exact) ? isnan(actual) : actual == exact;
    if (fabs(actual - exact) <= bound)
        return true;
    /* An f32 bound covers the last rounding already, unless the result overflows. */
    const bool rounds = dtype == SOFTDOT_F16 || dtype == SOFTDOT_BF16 || isinf(actual);
    return rounds && actual >= oracle_round(dtype, exact - bound) &&
           actual <= oracle_round(dtype, exact + bound);
}

/* Magnitudes rise with their codes, so this walks up to the nearest, and takes the even one of two.
 */
static int nearest_code(softdot_dtype dtype, double value) {
    int code = 0;
    for (; code < floats[dtype].largest_code; code++) {
        const double middle =
            (oracle_decode(dtype, (uint64_t)code) + oracle_decode(dtype, (uint64_t)code + 1)) / 2;
        if (fabs(value) < middle || (fabs(value) == middle && code % 2 == 0))
            break;
    }
    if (!signbit(value))
        return code;
    return dtype == SOFTDOT_INT8
               ? (256 - code) % 256
               : code + (1 << (floats[dtype].exponent_bits + floats[dtype].mantissa_bits));
}

int oracle_quantize(softdot_dtype dtype, softdot_dtype plain, int rounding, const double *values,
                    int count, int *codes) {
    const double largest = oracle_decode(dtype, (uint64_t)floats[dtype].largest_code);
    double amax = 0;
    for (int i = 0; i < count; i++) {
        amax = isfinite(values[i]) ? fmax(amax, fabs(values[i])) : INFINITY;
        codes[i] = 0;
    }
    if (isinf(amax))
        return 255;
    if (rounding == SOFTDOT_ROUNDING_EVEN && amax > 0) {
        const double step =
            power_of_two(ilogb(amax) - (dtype == SOFTDOT_INT8 ? 6 : floats[dtype].mantissa_bits));
        amax = floor(amax / step + 0.5) * step;
    }
    int exponent = -127;
    while (exponent < 127 && (rounding == SOFTDOT_ROUNDING_RCEIL
                                  ? amax > largest * power_of_two(exponent)
                                  : amax >= power_of_two(exponent + 1 + ilogb(largest))))
        exponent++;
    for (int i = 0; i < count; i++) {
        codes[i] = nearest_code(dtype, values[i] / power_of_two(exponent));
        const double restored = oracle_decode(dtype, (uint64_t)codes[i]) * power_of_two(exponent);
        if (isinf(oracle_round(plain, restored)))
            codes[i] += dtype == SOFTDOT_INT8 && restored < 0 ? 1 : -1;
    }
    return exponent + 127;
}

/* A double has over twice the digits of a float, so rounding its quotient gives the float's. */
static double f32(double value) {
    return (float)value;
}

double oracle_tensor_scale(double amax) {
    return fmax(f32(amax / 2688), 0x1p-120);
}

int oracle_quantize_nvfp4(softdot_dtype plain, double tensor_scale, const double *values, int count,
                          int *codes) {
    double amax = 0;
    for (int i = 0; i < count; i++) {
        amax = isfinite(values[i]) ? fmax(amax, fabs(values[i])) : INFINITY;
        codes[i] = 0;
    }
    if (isinf(amax) || !isfinite(tensor_scale) || tensor_scale < 0 || (tensor_scale == 0 && amax))
        return 0x7F;
    /* Beside a tiny tensor scale the steps keep f32's digits, but not its range. */
    const double lift = tensor_scale < 0x1p-100 ? 0x1p50 : 1, t = tensor_scale * lift;
    const double wanted = amax ? f32(f32(amax * lift / 6) / t) : 0;
    for (int byte = nearest_code(SOFTDOT_E4M3, fmax(wanted, 0x1p-9));; byte--) {
        const double scale = oracle_decode(SOFTDOT_E4M3, (uint64_t)byte);
        const double factor = scale * t > 0 ? f32(f32(1 / t) / scale) : 0;
        bool fits = true;
        for (int i = 0; i < count; i++) {
            codes[i] = nearest_code(SOFTDOT_E2M1, f32(values[i] * lift * factor));
            const double element = oracle_decode(SOFTDOT_E2M1, (uint64_t)codes[i]);
            fits &= isfinite(oracle_round(plain, f32(element * scale * tensor_scale)));
        }
        if (fits)
            return byte;
    }
}

/* Only F64 needs more than a double, and long double is slow where it is emulated. */
typedef struct total {
    bool wide;
    double narrow_sum;
    long double wide_sum;
} total;

static void add(total *t, double term) {
    if (t->wide)
        t->wide_sum += term;
    else
        t->narrow_sum += term;
}

static double value_of(const total *t) {
    return t->wide ? (double)t->wide_sum : t->narrow_sum;
}

static double unit_of(softdot_dtype dtype) {
    return dtype == SOFTDOT_F64 ? 0x1p-53 : 0x1p-24;
}

static double tiny_of(softdot_dtype dtype) {
    return dtype == SOFTDOT_F64 ? 0x1p-1022 : 0x1p-126;
}

double oracle_softmax(softdot_dtype dtype, bool logs, double scale, double sink, int64_t length,
                      const double *x, double *exact, double *bound) {
    const double u = unit_of(dtype);
    total terms = {.wide = dtype == SOFTDOT_F64};
    double max = -INFINITY;
    for (int64_t i = 0; i < length; i++)
        max = x[i] > max ? x[i] : max;
    const long double top = (long double)scale * max;
    const double gap = sink == -INFINITY ? sink : (double)(sink - top), lift = fmax(gap, 0);
    add(&terms, sink == INFINITY ? NAN : gap > 0 ? 1 : exp(gap));
    for (int64_t i = 0; i < length; i++) {
        const double below =
            terms.wide ? (double)(scale * ((long double)x[i] - max)) : scale * (x[i] - max);
        bound[i] = x[i] == -INFINITY ? scale * x[i] : below - lift;
        add(&terms, exact[i] = exp(bound[i]));
    }
    const double sum = value_of(&terms), log_sum = log(sum);
    for (int64_t i = 0; i < length; i++) {
        const double d = bound[i];
        exact[i] = logs ? d - log_sum : exact[i] / sum;
        bound[i] = logs             ? 16 * u * fmax(1, fabs(exact[i]))
                   : d == -INFINITY ? 0
                                    : (16 + 4 * fabs(d)) * u * exact[i] + tiny_of(dtype);
    }
    return (double)((gap > 0 ? sink : top) + log_sum);
}

double oracle_softmax_backward(softdot_dtype dtype, bool logs, double scale, int64_t length,
                               const double *y, const double *dy, double *exact, double *bound,
                               double *magnitude) {
    total terms = {.wide = dtype == SOFTDOT_F64};
    *magnitude = 0;
    for (int64_t i = 0; i < length; i++) {
        const double term = logs ? dy[i] : y[i] * dy[i];
        add(&terms, term);
        *magnitude += fabs(term);
    }
    const double sum = value_of(&terms);
    for (int64_t i = 0; i < length; i++) {
        const double p = logs ? exp(y[i]) : y[i];
        exact[i] = scale * (logs ? dy[i] - p * sum : p * (dy[i] - sum));
        const double units =
            logs ? 16 * fabs(dy[i]) + (p == 0 ? 0 : (16 + 4 * fabs(y[i])) * p * *magnitude)
                 : 16 * p * (fabs(dy[i]) + *magnitude);
        bound[i] = unit_of(dtype) * scale * units + tiny_of(dtype);
    }
    return sum;
}
