/* The named suites. Each has shapes for a GPU, for a CPU, or for both. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/data.h"

#define F32 SOFTDOT_F32
#define F16 SOFTDOT_F16
#define BF16 SOFTDOT_BF16
#define E4M3 SOFTDOT_E4M3
#define E5M2 SOFTDOT_E5M2
#define E2M1 SOFTDOT_E2M1

typedef struct builder {
    workloads *list;
    const char *suite;
    bool gpu;
    uint64_t seed;
} builder;

void add_workload(workloads *list, workload w) {
    workload *items = realloc(list->items, sizeof w * (size_t)(list->count + 1));
    if (!items)
        fail("out of memory");
    items[list->count] = w;
    *list = (workloads){items, list->count + 1};
}

static workload *add(const builder *b, operation op, softdot_dtype dtype, int64_t rows,
                     int64_t columns) {
    add_workload(
        b->list,
        (workload){b->suite, op, 2, {rows, columns}, .axis = 1, .in = dtype, .out = dtype});
    return &b->list->items[b->list->count - 1];
}

static workload *add_dot(const builder *b, softdot_dtype a_type, softdot_dtype b_type, int64_t m,
                         int64_t n, int64_t k) {
    add_workload(
        b->list,
        (workload){b->suite, SCALED_DOT, 3, {m, n, k}, .in = a_type, .out = F32, .b = b_type});
    return &b->list->items[b->list->count - 1];
}

static void row_lengths(const builder *b, operation op, softdot_dtype dtype, bool log) {
    for (int64_t n = 256; n <= 262144; n *= 2)
        add(b, op, dtype, n <= 65536 ? 32768 : (INT64_C(1) << 31) / n, n)->log = log;
}

static void rows(const builder *b) {
    if (b->gpu) {
        row_lengths(b, SOFTMAX, BF16, false);
        row_lengths(b, SOFTMAX, F16, false);
        row_lengths(b, SOFTMAX, F32, false);
        row_lengths(b, SOFTMAX, BF16, true);
        return;
    }
    for (int i = 0; i < 2; i++) {
        add(b, SOFTMAX, i ? BF16 : F32, 8192, 4096);
        add(b, SOFTMAX, i ? BF16 : F32, 256, 50257);
    }
}

static void backward(const builder *b) {
    if (b->gpu) {
        row_lengths(b, BACKWARD, BF16, false);
        row_lengths(b, BACKWARD, F32, false);
    } else {
        add(b, BACKWARD, F32, 8192, 4096);
    }
}

static void widths(const builder *b) {
    for (int64_t n = 256; n <= 16128; n += 256)
        add(b, SOFTMAX, F32, 4096, n);
}

static void add_each(const builder *b, softdot_dtype dtype, int axis, int count,
                     const int64_t (*shapes)[2]) {
    for (int i = 0; i < count; i++)
        add(b, SOFTMAX, dtype, shapes[i][0], shapes[i][1])->axis = axis;
}

static void small(const builder *b) {
    if (b->gpu)
        add_each(b, F32, 1, 5,
                 (const int64_t[][2]){{4, 64}, {16, 512}, {32, 1024}, {128, 2048}, {256, 4096}});
    else
        add_each(b, F32, 1, 4,
                 (const int64_t[][2]){{4096, 64}, {1024, 1024}, {64, 4096}, {1, 131072}});
}

static void odd(const builder *b) {
    add_each(b, BF16, 1, 3,
             (const int64_t[][2]){{b->gpu ? 8192 : 256, 50257}, {262144, 197}, {1048576, 10}});
}

static void few(const builder *b) {
    add_each(b, BF16, 1, 3, (const int64_t[][2]){{1, 131072}, {16, 151936}, {64, 262144}});
}

static void outer(const builder *b) {
    if (!b->gpu)
        add_each(b, F32, 0, 3, (const int64_t[][2]){{4096, 10}, {4096, 128}, {8192, 1024}});
    for (int64_t n = 512; b->gpu && n <= 131072; n *= 2)
        add_each(b, F32, 0, 4, (const int64_t[][2]){{n, 10}, {n, 128}, {n, 1024}, {n, 4096}});
}

static softdot_dtype random_type(uint64_t *state, unsigned types) {
    for (uint64_t skipped = next_random(state) % (uint64_t)__builtin_popcount(types); skipped > 0;
         skipped--)
        types &= types - 1;
    return (softdot_dtype)__builtin_ctz(types);
}

/* Inputs of 32 to 128 MiB. Half of the extents are multiples of 8, as real ones tend to be, and
 * one view in four starts off its alignment. */
static void random_softmax(const builder *b) {
    uint64_t state = b->seed;
    for (int i = 0; i < 200; i++) {
        const softdot_dtype dtype = random_type(&state, SD_FLOAT_TYPES);
        workload *w = add(b, next_random(&state) % 2 ? BACKWARD : SOFTMAX, dtype, 0, 0);
        w->out = next_random(&state) % 5 == 0 ? F32 : dtype;
        w->log = next_random(&state) % 4 == 0;
        w->rank = 2 + (int)(next_random(&state) % 3);
        w->axis = (int)(next_random(&state) % (uint64_t)w->rank);
        double left =
            (double)log_uniform(&state, 32 << 20, 128 << 20) / (double)softdot_row_bytes(dtype, 1);
        for (int step = 0; step < w->rank; step++) {
            int64_t extent = step == 0            ? log_uniform(&state, 2, 4 << 20)
                             : step < w->rank - 1 ? log_uniform(&state, 1, fmax(left, 1))
                                                  : (int64_t)ceil(left);
            if (extent > 8 && next_random(&state) % 2)
                extent = (extent + 7) / 8 * 8;
            w->shape[(w->axis + step) % w->rank] = extent;
            left /= (double)extent;
        }
        for (int v = 0; v < 3; v++)
            w->shift[v] = next_random(&state) % 4 ? 0 : 1 + (int)(next_random(&state) % 7);
    }
}

static void dot(const builder *b) {
    add_dot(b, E4M3, E4M3, 512, 1024, 512);
    add_dot(b, E4M3, E4M3, 512, 1024, 512)->b_transposed = true;
    add_dot(b, E4M3, E4M3, 2048, 2048, 2048);
    const int64_t tokens[] = {1, 16, 512};
    for (int i = 0; i < COUNT(tokens); i++)
        add_dot(b, b->gpu ? BF16 : F32, E2M1, tokens[i], 5760, 2880);
    if (!b->gpu)
        return;
    add_dot(b, E5M2, E5M2, 512, 1024, 512);
    add_dot(b, BF16, E5M2, 512, 1024, 512);
    add_dot(b, F16, E5M2, 512, 1024, 512);
    add_dot(b, E4M3, E4M3, 8192, 8192, 8192);
    add_dot(b, E2M1, E2M1, 8192, 8192, 8192);
    add_dot(b, E4M3, E4M3, 8192, 8192, 8192)->fast = true;
    add_dot(b, E2M1, E2M1, 8192, 8192, 8192)->fast = true;
    const int64_t batches[] = {4096, 128, 16, 1};
    for (int i = 0; i < COUNT(batches); i++)
        add_dot(b, BF16, E2M1, batches[i], 14336, 4096);
    add_dot(b, BF16, E2M1, 16, 28672, 8192);
    add_dot(b, BF16, E4M3, 16, 14336, 4096);
}

/* A is bf16 or MX. Three in four N are multiples of 8, and one product in six is a batch. */
static void random_dot(const builder *b) {
    uint64_t state = b->seed;
    for (int i = 0; i < (b->gpu ? 100 : 0); i++) {
        const softdot_dtype a_type =
            next_random(&state) % 2 ? BF16 : random_type(&state, SD_TYPES_OF(SD_KIND_MX));
        workload *w = add_dot(b, a_type, random_type(&state, SD_TYPES_OF(SD_KIND_MX)), 0, 0, 0);
        w->shape[0] = log_uniform(&state, 1, 8192);
        w->shape[1] = log_uniform(&state, 512, 16384);
        w->shape[1] -= next_random(&state) % 4 ? w->shape[1] % 8 : 0;
        w->shape[2] = log_uniform(&state, 512, 16384) / 32 * 32;
        w->b_transposed = next_random(&state) % 2;
        w->batch = next_random(&state) % 6 ? 1 : (int)log_uniform(&state, 2, 8);
        w->decodes = true;
    }
}

static void storage(const builder *b) {
    const softdot_dtype types[] = {SOFTDOT_E2M1_GGUF, SOFTDOT_NVFP4, SOFTDOT_E2M3_UNPACKED, E2M1,
                                   SOFTDOT_NVFP4};
    const int64_t tokens[] = {1, 4, 16, 512};
    for (int t = 0; t < COUNT(types); t++)
        for (int i = 0; i < COUNT(tokens); i++) {
            add_dot(b, b->gpu ? BF16 : F32, types[t], tokens[i], 5760, 2880)->b_swizzled = t >= 3;
            if (b->gpu)
                add_dot(b, BF16, types[t], tokens[i], 14336, 4096)->b_swizzled = t >= 3;
        }
}

static void quantize(const builder *b) {
    const int64_t n = b->gpu ? 16384 : 4096;
    for (int i = 0; i < 2; i++) {
        add(b, QUANTIZE, b->gpu ? BF16 : F32, n, n)->out = i ? E2M1 : E4M3;
        add(b, DEQUANTIZE, b->gpu ? BF16 : F32, n, n)->in = i ? E2M1 : E4M3;
    }
}

static void tiny(const builder *b) {
    const int64_t shapes[][2] = {{1, 64}, {4, 64}, {1, 1000}};
    for (int i = 0; i < (b->gpu ? 0 : COUNT(shapes)); i++)
        add(b, SOFTMAX, F32, shapes[i][0], shapes[i][1])->plain = true;
}

/* Pairs: a problem too large for the cache, then one ten times its size. */
static void growth(const builder *b) {
    const int64_t shapes[][5] = {{2048, 4096, 20480, 4096, 1},
                                 {1, 8000000, 1, 80000000, 1},
                                 {800000, 10, 8000000, 10, 1},
                                 {8192, 1024, 8192, 10240, 0},
                                 {800000, 10, 8000000, 10, 0}};
    if (b->gpu)
        return;
    for (int i = 0; i < 2 * COUNT(shapes); i++) {
        const int64_t *shape = shapes[i / 2];
        add(b, SOFTMAX, F32, shape[i % 2 ? 2 : 0], shape[i % 2 ? 3 : 1])->axis = (int)shape[4];
    }
    add(b, QUANTIZE, F32, 4096, 4096)->out = E2M1;
    add(b, QUANTIZE, F32, 40960, 4096)->out = E2M1;
    add_dot(b, F32, E2M1, 1, 5760, 2880);
    add_dot(b, F32, E2M1, 1, 57600, 2880);
    add_dot(b, E4M3, E4M3, 1536, 1536, 1536);
    add_dot(b, E4M3, E4M3, 3072, 3072, 3840);
}

static void fused(const builder *b) {
    const int64_t shapes[][3] = {{b->gpu ? 64 : 8, 2048, 2048},
                                 {b->gpu ? 6144 : 96, 128, 128},
                                 {b->gpu ? 3072 : 48, 197, 197}};
    for (int i = 0; i < 3 * COUNT(shapes); i++) {
        const int64_t *shape = shapes[i / 3];
        add_workload(b->list, (workload){b->suite,
                                         SOFTMAX,
                                         3,
                                         {shape[0], shape[1], shape[2]},
                                         2,
                                         BF16,
                                         BF16,
                                         .option = (variety)(CAUSAL + i % 3)});
    }
    if (b->gpu)
        add(b, SOFTMAX, BF16, 8192, 128256)->out = F32;
}

/* Within a quarter of `usual`. */
static int64_t near(uint64_t *state, int64_t usual) {
    return log_uniform(state, 0.75 * (double)usual, 1.25 * (double)usual);
}

/* Long and short rows, each followed by two neighbours drawn from the seed, with each option. */
static void logits(const builder *b) {
    const int64_t shapes[][3] = {{b->gpu ? 64 : 4, 2048, 2048}, {b->gpu ? 1024 : 32, 256, 197}};
    uint64_t state = b->seed;
    for (int i = 0; i < 3 * COUNT(shapes); i++) {
        const int64_t *usual = shapes[i / 3], keys = i % 3 ? near(&state, usual[2]) : usual[2];
        const int64_t length = i % 3 == 1 ? keys / 8 * 8 : keys;
        for (variety option = CAUSAL; option <= LOGSUMEXP; option++) {
            /* A causal mask needs no more queries than keys. */
            const int64_t queries =
                option == CAUSAL || option == WINDOW ? sd_min(usual[1], length) : usual[1];
            add_workload(b->list, (workload){b->suite,
                                             SOFTMAX,
                                             3,
                                             {usual[0] * usual[1] / queries, queries, length},
                                             2,
                                             BF16,
                                             BF16,
                                             .option = option});
        }
    }
}

/* Usual weights, and then as many neighbours drawn from the seed. */
static void bias(const builder *b) {
    const int64_t weights[][2] = {{14336, 4096}, {4096, 4096}, {5760, 2880}, {28672, 8192}},
                  tokens[] = {1, 16, 32, 64, 128, 256, 512, 4096};
    uint64_t state = b->seed;
    for (int i = 0; i < (b->gpu ? 2 * COUNT(weights) * COUNT(tokens) : COUNT(tokens) - 1); i++) {
        const int64_t *usual = weights[b->gpu ? i / COUNT(tokens) % COUNT(weights) : 2],
                      m = tokens[i % COUNT(tokens)];
        workload *w = add_dot(b, BF16, E2M1, m, usual[0], usual[1]);
        for (int d = 0; d < 3 && i >= COUNT(weights) * COUNT(tokens); d++)
            w->shape[d] = d ? near(&state, w->shape[d]) / 32 * 32 : near(&state, m);
        w->out = BF16;
        w->option = BIAS;
    }
}

/* Each followed by two neighbours drawn from the seed. */
static void loss(const builder *b) {
    const int64_t shapes[][2] = {{8192, 32768}, {8192, 50257}, {8192, 128256}, {4096, 262144}};
    uint64_t state = b->seed;
    for (int i = 0; i < 3 * COUNT(shapes); i++) {
        workload *w = add(b, LOSS, BF16, shapes[i / 3][0] / (b->gpu ? 1 : 32), shapes[i / 3][1]);
        for (int d = 0; d < 2 && i % 3; d++)
            w->shape[d] = near(&state, w->shape[d]);
    }
}

static void reproducible(const builder *b) {
    const int first = b->list->count;
    if (b->gpu) {
        for (int i = 0; i < 3; i++)
            for (int64_t n = 256; n <= 32768; n *= 2)
                add(b, SOFTMAX, i == 1 ? F32 : BF16, 32768, n)->log = i == 2;
        few(b);
        add_each(b, F32, 0, 3, (const int64_t[][2]){{512, 4096}, {8192, 1024}, {131072, 128}});
    } else {
        rows(b);
        small(b);
        outer(b);
    }
    odd(b);
    for (int i = first; i < b->list->count; i++)
        b->list->items[i].option = REPRODUCIBLE;
}

static void quick(const builder *b) {
    add(b, SOFTMAX, b->gpu ? BF16 : F32, b->gpu ? 32768 : 8192, 4096);
    add(b, BACKWARD, b->gpu ? BF16 : F32, b->gpu ? 32768 : 8192, 4096);
    add(b, QUANTIZE, F32, 4096, 4096)->out = E4M3;
    add_dot(b, E4M3, E4M3, 2048, 2048, 2048);
}

static const struct {
    const char *name, *summary;
    void (*build)(const builder *);
} suites[] = {
    {"quick", "one shape of each operation (the default)", quick},
    {"rows", "softmax over the last axis, from short rows to long", rows},
    {"backward", "the gradient of softmax, on the same shapes", backward},
    {"widths", "f32 softmax on 4096 rows of every multiple of 256 up to 16128", widths},
    {"small", "softmax on tensors that fit the cache", small},
    {"odd", "rows that are tiny or misaligned", odd},
    {"few", "a few very long rows", few},
    {"outer", "softmax over axis 0", outer},
    {"dot", "scaled dot, from one row to large squares", dot},
    {"storage", "GGUF, NVFP4, unpacked and swizzled weights against plain ones", storage},
    {"quantize", "quantise and dequantise", quantize},
    {"fused", "masks and a bias; on a CPU against plain softmax", fused},
    {"logits", "each logit option, with neighbours drawn from --seed", logits},
    {"bias", "scaled dot with a bias against none, with such neighbours", bias},
    {"loss", "cross-entropy and its gradient in one call, with such neighbours", loss},
    {"reproducible", "that mode; on a CPU against the default one", reproducible},
    {"tiny", "the smallest softmax calls against a loop over expf, for a CPU", tiny},
    {"growth", "problems and ones ten times their size, for a CPU", growth},
    {"random-softmax", "200 problems drawn from --seed", random_softmax},
    {"random-dot", "100 products drawn from --seed, for a GPU", random_dot},
};

bool add_suite(workloads *list, const char *name, bool gpu, uint64_t seed) {
    bool found = false;
    for (int s = 0; s < COUNT(suites); s++)
        if (strcmp(name, suites[s].name) == 0 || (strcmp(name, "all") == 0 && s > 0) ||
            (strcmp(name, "random") == 0 && strstr(suites[s].name, name))) {
            suites[s].build(&(builder){list, suites[s].name, gpu, seed});
            found = true;
        }
    return found;
}

void print_suites(FILE *to) {
    for (int s = 0; s < COUNT(suites); s++)
        fprintf(to, "  %-14s %s\n", suites[s].name, suites[s].summary);
    fprintf(to, "  %-14s both of those\n", "random");
    fprintf(to, "  %-14s every suite but quick\n", "all");
}
