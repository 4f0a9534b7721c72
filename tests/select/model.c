#include "tests/select/model.h"

#include <float.h>

void model_philox(const uint32_t key[2], uint32_t counter[4]) {
    for (uint32_t round = 0; round < 10; round++) {
        const uint64_t products[] = {counter[0] * UINT64_C(3528531795),
                                     counter[2] * UINT64_C(3449720151)};
        const uint32_t next[] = {
            (uint32_t)(products[1] >> 32) ^ counter[1] ^ (key[0] + round * 2654435769U),
            (uint32_t)products[1],
            (uint32_t)(products[0] >> 32) ^ counter[3] ^ (key[1] + round * 3144134277U),
            (uint32_t)products[0]};
        memcpy(counter, next, sizeof next);
    }
}

static uint64_t weight_of(float value, float max, float temperature) {
    static const float polynomial[] = {0x1.5bba12p-10F, 0x1.3cea88p-7F, 0x1.c6b752p-5F,
                                       0x1.ebf9bcp-3F,  0x1.62e42ap-1F, 1};
    const float gain = (float)fmin(M_LOG2E / temperature, FLT_MAX), distance = value - max;
    const double power = nearbyint((double)distance * gain);
    if (power < -50)
        return 0;
    const float rest = (float)((double)distance * gain - power);
    float p = polynomial[0];
    for (int i = 1; i < COUNT(polynomial); i++)
        p = fmaf(p, rest, polynomial[i]);
    return (uint64_t)nearbyint(ldexp(p, (int)power + 40));
}

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

/* Of finite values in descending order. */
static int64_t with_equals(const float *sorted, int64_t kept, int64_t all) {
    while (kept < all && sorted[kept] == sorted[kept - 1])
        kept++;
    return kept;
}

static float cutoff_of(const float *sorted, int64_t kept, const settings *s) {
    if (s->top_k > 0 && s->top_k < kept)
        kept = with_equals(sorted, s->top_k, kept);
    uint64_t total = 0, sum = 0;
    for (int64_t i = 0; i < kept; i++)
        total += weight_of(sorted[i], sorted[0], s->temperature);
    int64_t fewest = 0;
    do
        sum += weight_of(sorted[fewest++], sorted[0], s->temperature);
    while (fewest < kept && (s->top_p == 1 || sum < (uint64_t)ceil((double)total * s->top_p)));
    kept = with_equals(sorted, fewest, kept);
    while (sorted[kept - 1] < sorted[0] + s->temperature * log((double)s->min_p))
        kept--;
    return sorted[kept - 1];
}

static int64_t draw(const float *values, int64_t length, float max, float cutoff, const settings *s,
                    uint64_t *total) {
    for (int64_t i = 0; i < length; i++)
        *total += values[i] >= cutoff ? weight_of(values[i], max, s->temperature) : 0;
    uint32_t counter[] = {(uint32_t)s->step, (uint32_t)(s->step >> 32), (uint32_t)s->stream,
                          (uint32_t)(s->stream >> 32)};
    model_philox((const uint32_t[]){(uint32_t)s->seed, (uint32_t)(s->seed >> 32)}, counter);
    __extension__ const uint64_t point =
        (uint64_t)((unsigned __int128)((uint64_t)counter[1] << 32 | counter[0]) * *total >> 64);
    int64_t token = -1;
    for (uint64_t sum = 0; sum <= point;) {
        token++;
        sum += values[token] >= cutoff ? weight_of(values[token], max, s->temperature) : 0;
    }
    return token;
}

drawn model_sample(const float *values, int64_t length, const settings *s) {
    float *sorted = allocate((size_t)length * sizeof *sorted);
    int64_t finite = 0;
    bool bad = !(s->temperature >= 0 && s->temperature <= 0x1p60F && s->top_k >= -1 &&
                 s->top_p >= 0 && s->top_p <= 1 && s->min_p >= 0 && s->min_p <= 1);
    for (int64_t i = 0; i < length; i++) {
        bad |= !(values[i] < INFINITY);
        if (isfinite(values[i]))
            sorted[finite++] = values[i];
    }
    qsort(sorted, (size_t)finite, sizeof *sorted, descending);
    drawn d = {-1, NAN, NAN};
    if (!bad && finite > 0 && s->temperature == 0) {
        for (d = (drawn){0, 0, sorted[0]}; values[d.token] != sorted[0];)
            d.token++;
    } else if (!bad && finite > 0) {
        uint64_t total = 0;
        d.cutoff = cutoff_of(sorted, finite, s);
        d.token = draw(values, length, sorted[0], (float)d.cutoff, s, &total);
        d.log_probability =
            ((double)values[d.token] - sorted[0]) / s->temperature - log(ldexp((double)total, -40));
    }
    free(sorted);
    return d;
}
