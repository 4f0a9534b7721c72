/* The sampler gives the model's very tokens. tests/python/test_sample.py checks their distribution.
 */
#include <inttypes.h>

#include "tests/select/model.h"
#include "tests/select/rows.h"

enum {
    LOGITS,
    BIAS,
    MASK,
    SEEDS,
    STEPS,
    TEMPERATURES,
    TOP_KS,
    TOP_PS,
    MIN_PS,
    TOKENS,
    LOG_PROBS,
    CUTOFF,
    ARRAYS
};

typedef struct sampling {
    array array[ARRAYS];
    const softdot_tensor *view[ARRAYS];
    settings numbers;
} sampling;

static settings any_settings(int64_t classes, bool may_be_bad) {
    static const float temperatures[] = {1, 1, 0.7F, 2.5F, 0, 1e-3F, 1e-42F, 0x1p60F, -1, NAN};
    static const float shares[] = {1, 1, 0.9F, 0.5F, 0.999F, 0, 0.01F, 0.99999994F, 1.5F};
    const int64_t counts[] = {0, -1, 1, 50, random_below(classes + 2), 1 + random_below(9), -2};
    const bool bad = may_be_bad && random_below(8) == 0;
    return (settings){random_bits(),
                      random_bits() >> random_below(64),
                      0,
                      counts[random_below(COUNT(counts) - !bad)],
                      temperatures[random_below(COUNT(temperatures) - 2 * !bad)],
                      shares[random_below(COUNT(shares) - !bad)],
                      random_below(2) ? 0 : shares[random_below(COUNT(shares) - !bad)]};
}

static softdot_status sample(const void *argument, const softdot_exec *exec) {
    const sampling *s = argument;
    const settings *n = &s->numbers;
    const softdot_tensor *const *v = s->view;
    const softdot_sample_options o = {
        sizeof o,  n->seed,  n->step,  n->temperature,  n->top_k,     n->top_p,
        n->min_p,  v[SEEDS], v[STEPS], v[TEMPERATURES], v[TOP_KS],    v[TOP_PS],
        v[MIN_PS], NULL,     v[BIAS],  v[MASK],         v[LOG_PROBS], v[CUTOFF]};
    return softdot_sample(target, v[LOGITS], v[TOKENS], &o, exec);
}

static void add_settings(sampling *s, shape rows, int64_t classes) {
    for (int i = SEEDS; i <= MIN_PS; i++) {
        if (random_below(3) == 0)
            continue;
        const bool integer = i == SEEDS || i == STEPS || i == TOP_KS;
        array *a = &s->array[i];
        *a = make_array(integer ? any_integer() : SOFTDOT_F32, rows, any_layout(), INPUT);
        for (int64_t row = 0; row < a->count; row++) {
            const settings own = any_settings(classes, true);
            integer ? set_code(a, row, i == TOP_KS ? (uint64_t)own.top_k : own.seed)
                    : set_value(a, row,
                                i == TEMPERATURES ? own.temperature
                                : i == TOP_PS     ? own.top_p
                                                  : own.min_p);
        }
    }
}

static settings settings_of(const sampling *s, int64_t row) {
    const array *a = s->array;
    const settings *n = &s->numbers;
    return (settings){s->view[SEEDS] ? get_code(&a[SEEDS], row) : n->seed,
                      s->view[STEPS] ? get_code(&a[STEPS], row) : n->step,
                      s->view[SEEDS] ? 0 : (uint64_t)row,
                      s->view[TOP_KS] ? get_integer(&a[TOP_KS], row) : n->top_k,
                      s->view[TEMPERATURES] ? (float)get_value(&a[TEMPERATURES], row)
                                            : n->temperature,
                      s->view[TOP_PS] ? (float)get_value(&a[TOP_PS], row) : n->top_p,
                      s->view[MIN_PS] ? (float)get_value(&a[MIN_PS], row) : n->min_p};
}

static void check_row(const sampling *s, int64_t row, int64_t classes, float *values) {
    const array *a = s->array;
    for (int64_t i = 0; i < classes; i++) {
        values[i] = (float)get_value(&a[LOGITS], row * classes + i);
        if (s->view[BIAS])
            values[i] += (float)get_value(&a[BIAS], i);
        if (s->view[MASK] && !get_code(&a[MASK], row * classes + i))
            values[i] = -INFINITY;
    }
    const settings own = settings_of(s, row);
    const drawn d = model_sample(values, classes, &own);
    describe("%s %s, row %" PRId64 ", temperature %g, k %" PRId64 ", p %.9g, min_p %g",
             dtype_name(a[LOGITS].view.dtype), shape_text(shape_of(&a[LOGITS])), row,
             own.temperature, own.top_k, own.top_p, own.min_p);
    CHECK(get_integer(&a[TOKENS], row) == d.token, "the token is %" PRId64 ", not %" PRId64,
          get_integer(&a[TOKENS], row), d.token);
    check_element("cutoff", &a[CUTOFF], row, d.cutoff, 0);
    check_element("log_probs", &a[LOG_PROBS], row, d.log_probability,
                  ROUNDING * fabs(d.log_probability) + 1e-9);
}

static void check_random(int64_t rows, int64_t classes) {
    const shape leading = any_rows(rows), all = with_last(leading, classes);
    sampling s = {.numbers = any_settings(classes, false)};
    s.array[LOGITS] = hard_rows(any_float(), all);
    if (random_below(4) == 0)
        s.array[BIAS] = normal_array(SOFTDOT_F32, SHAPE(classes), any_layout(), 1);
    if (random_below(4) == 0) {
        s.array[MASK] = make_array(SOFTDOT_BOOL, all, any_layout(), INPUT);
        for (int64_t i = 0; i < s.array[MASK].count; i++)
            set_code(&s.array[MASK], i, random_below(3) > 0);
    }
    add_settings(&s, leading, classes);
    for (int i = TOKENS; i < ARRAYS; i++)
        s.array[i] =
            make_array(i == TOKENS ? any_integer() : SOFTDOT_F32, leading, any_layout(), OUTPUT);
    for (int i = 0; i < ARRAYS; i++)
        s.view[i] = optional_view(&s.array[i]);
    call_in_workspace(sample, &s);
    for (int i = TOKENS; i < ARRAYS; i++)
        download(&s.array[i]);
    float *values = allocate((size_t)classes * sizeof *values);
    for (int64_t row = 0; row < rows; row++)
        check_row(&s, row, classes, values);
    free(values);
    free_arrays(s.array, ARRAYS);
}

static void short_rows(void) {
    for (int round = 0; round < 400; round = next_round(round))
        check_random(random_below(30), random_below(round % 2 ? 12 : 300));
}

static void long_rows(void) {
    for (int round = 0; round < 24; round = next_round(round))
        check_random(1 + random_below(6), 300 + random_below(round % 3 ? 5000 : 60000));
}

/* On Hopper the first three fill clusters of several sizes, and the last fits none. */
static void whole_vocabularies(void) {
    const int64_t classes[] = {50257, 151936, 262144, 500009};
    for (int round = 0; round < 3 * COUNT(classes); round = next_round(round))
        check_random(round == 0 ? 70 : 3, classes[round % COUNT(classes)]);
}

/* The first known answers of the generator's authors, from Random123. */
static void the_model_has_philox(void) {
    uint32_t zeros[4] = {0}, digits[] = {0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344};
    model_philox((const uint32_t[]){0, 0}, zeros);
    model_philox((const uint32_t[]){0xA4093822, 0x299F31D0}, digits);
    CHECK(zeros[0] == 0x6627E8D5 && zeros[1] == 0xE169C58D && digits[0] == 0xD16CFE09 &&
              digits[1] == 0x94FDCCEB,
          "it gives %08x and %08x", zeros[0], digits[0]);
}

/* A seed must give the same results in every later release. */
static void pinned_results(void) {
    enum { ROWS = 64, CLASSES = 5003 };
    sampling s = {.numbers = {2026, 3, 0, 900, 0.8F, 0.95F, 1e-4F}};
    s.array[LOGITS] = make_array(SOFTDOT_F32, SHAPE(ROWS, CLASSES), DENSE, INPUT);
    for (int64_t i = 0; i < s.array[LOGITS].count; i++)
        set_value(&s.array[LOGITS], i, (double)(i * i % 10007) / 512);
    for (int i = TOKENS; i < ARRAYS; i++)
        s.array[i] =
            make_array(i == TOKENS ? SOFTDOT_I32 : SOFTDOT_F32, SHAPE(ROWS), DENSE, OUTPUT);
    for (int i = 0; i < ARRAYS; i++)
        s.view[i] = optional_view(&s.array[i]);
    call_in_workspace(sample, &s);
    uint64_t sum = 0;
    for (int i = TOKENS; i < ARRAYS; i++) {
        download(&s.array[i]);
        for (int64_t row = 0; row < ROWS; row++)
            sum = (sum ^ get_code(&s.array[i], row)) * 0x100000001B3;
    }
    CHECK(sum == 0x325A6F09054D4F7A, "the checksum is 0x%016" PRIX64, sum);
    free_arrays(s.array, ARRAYS);
}

const test_case sample_cases[] = {CASE(short_rows),         CASE(long_rows),
                                  CASE(whole_vocabularies), CASE(the_model_has_philox),
                                  CASE(pinned_results),     END_OF_CASES};
