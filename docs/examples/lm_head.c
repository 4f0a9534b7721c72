/* The last layer of a language model: quantise its output weights to MXFP8, multiply hidden states
 * by them, and draw the next tokens. The same code runs on a GPU or on the CPU.
 *
 *     lm_head           made-up data of GPT-2's size
 *     lm_head FOLDER    the tensors that export_gpt2.py wrote there
 */
#include <math.h>
#include <softdot.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WIDTH 768 /* of a hidden state */
#define TOP 5
#define LINE 128
#define REPEATS 20

typedef struct model {
    size_t words, prompts;
    float *weights, *hidden; /* [words][WIDTH] and [prompts][WIDTH] */
    char (*word)[LINE], (*prompt)[LINE];
} model;

static void require(int condition, const char *problem, const char *detail) {
    if (!condition) {
        fprintf(stderr, "lm_head: %s%s\n", problem, detail);
        exit(EXIT_FAILURE);
    }
}

static void check(softdot_status status) {
    require(status == SOFTDOT_OK, softdot_last_error(), "");
}

static void *host_alloc(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    require(memory != NULL, "out of memory", "");
    return memory;
}

/* ---- The part to copy ---- */

/* Memory on the context's device, filled from `host` unless that is NULL. */
static void *device_alloc(const softdot_context *ctx, size_t bytes, const void *host) {
    void *memory;
    check(softdot_alloc(ctx, bytes, &memory));
    if (host)
        check(softdot_copy(ctx, memory, host, bytes, NULL));
    return memory;
}

/* Draws a token for each row of logits. Both are on the context's device. */
static void draw(const softdot_context *ctx, const softdot_tensor *logits, void *tokens,
                 const softdot_exec *exec) {
    const softdot_tensor drawn = softdot_contiguous(tokens, SOFTDOT_I32, 1, logits->shape);
    softdot_sample_options options = SOFTDOT_SAMPLE_OPTIONS_INIT;
    options.seed = 2026;
    options.step = 0; /* count this up for each token of an answer */
    options.temperature = 0.8;
    options.top_k = 50;
    options.top_p = 0.9;
    check(softdot_sample(ctx, logits, &drawn, &options, exec));
}

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Returns logits [prompts][words], and writes a token for each prompt. Unless `rounded` is NULL, it
 * receives the weights as quantising left them. */
static float *predict(const softdot_context *ctx, const model *m, int32_t *tokens, float *rounded) {
    const int64_t words = (int64_t)m->words, prompts = (int64_t)m->prompts;
    const size_t weight_bytes = m->words * WIDTH * sizeof(float);
    const size_t logit_bytes = m->prompts * m->words * sizeof(float);
    void *memory[] = {device_alloc(ctx, weight_bytes, m->weights),
                      device_alloc(ctx, m->words * softdot_row_bytes(SOFTDOT_E4M3, WIDTH), NULL),
                      device_alloc(ctx, m->words * SOFTDOT_MX_SCALES(WIDTH), NULL),
                      device_alloc(ctx, m->prompts * WIDTH * sizeof(float), m->hidden),
                      device_alloc(ctx, logit_bytes, NULL),
                      device_alloc(ctx, m->prompts * sizeof *tokens, NULL)};
    softdot_tensor weights = softdot_matrix(memory[0], SOFTDOT_F32, words, WIDTH);
    softdot_operand mxfp8 =
        softdot_operand_matrix(memory[1], memory[2], SOFTDOT_E4M3, words, WIDTH);
    softdot_operand hidden = softdot_operand_matrix(memory[3], NULL, SOFTDOT_F32, prompts, WIDTH);
    softdot_tensor logits = softdot_matrix(memory[4], SOFTDOT_F32, prompts, words);

    /* Once, when the model is loaded. The rceil rule never clips a block's largest weights. */
    softdot_quantize_options options = SOFTDOT_QUANTIZE_OPTIONS_INIT;
    options.rounding = SOFTDOT_ROUNDING_RCEIL;
    check(softdot_quantize(ctx, &weights, &mxfp8, &options, NULL));

    /* For each token. The first round warms up, and is not timed. */
    double start = 0;
    for (int round = 0; round <= REPEATS; round++) {
        check(softdot_scaled_dot(ctx, &hidden, &mxfp8, &logits, NULL, NULL));
        draw(ctx, &logits, memory[5], NULL);
        if (round == 0 || round == REPEATS)
            check(softdot_synchronize(ctx, NULL));
        if (round == 0)
            start = seconds();
    }
    const double each = (seconds() - start) / REPEATS;

    /* A dry run tells what a call does. */
    softdot_plan dot = SOFTDOT_PLAN_INIT, sampler = SOFTDOT_PLAN_INIT;
    softdot_exec exec = SOFTDOT_EXEC_INIT;
    exec.dry_run = &dot;
    check(softdot_scaled_dot(ctx, &hidden, &mxfp8, &logits, NULL, &exec));
    exec.dry_run = &sampler;
    draw(ctx, &logits, memory[5], &exec);
    printf("%s\n  kernels %s and %s: %.3f ms for %zu prompts, %.0f GFLOP/s\n",
           softdot_describe(ctx), dot.kernel, sampler.kernel, each * 1e3, m->prompts,
           2e-9 * (double)(prompts * words * WIDTH) / each);

    float *on_host = host_alloc(logit_bytes, 1);
    check(softdot_copy(ctx, on_host, logits.data, logit_bytes, NULL));
    check(softdot_copy(ctx, tokens, memory[5], m->prompts * sizeof *tokens, NULL));
    if (rounded) {
        check(softdot_dequantize(ctx, &mxfp8, &weights, NULL, NULL));
        check(softdot_copy(ctx, rounded, weights.data, weight_bytes, NULL));
    }
    for (size_t i = 0; i < sizeof memory / sizeof memory[0]; i++)
        check(softdot_free(ctx, memory[i]));
    return on_host;
}

/* ---- Data ---- */

static FILE *open_in(const char *folder, const char *name, size_t *bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "cannot read ", path);
    *bytes = (size_t)ftell(file);
    rewind(file);
    return file;
}

/* Reads STEM.f32, rows of WIDTH floats, and STEM.txt, a name for each row. Returns the rows. */
static size_t read_rows(const char *folder, const char *stem, float **values,
                        char (**names)[LINE]) {
    char name[32];
    size_t bytes;
    snprintf(name, sizeof name, "%s.f32", stem);
    FILE *file = open_in(folder, name, &bytes);
    const size_t row_bytes = WIDTH * sizeof(float), rows = bytes / row_bytes;
    *values = host_alloc(rows, row_bytes);
    require(rows > 0 && bytes % row_bytes == 0 && fread(*values, row_bytes, rows, file) == rows,
            name, " must hold rows of 768 floats");
    fclose(file);

    snprintf(name, sizeof name, "%s.txt", stem);
    file = open_in(folder, name, &bytes);
    *names = host_alloc(rows, LINE);
    for (size_t i = 0; i < rows; i++) {
        int c = fgetc(file);
        require(c != EOF, name, " must have a line for each row of floats");
        for (int length = 0; c != EOF && c != '\n'; c = fgetc(file))
            if (length < LINE - 1 && c != '\r')
                (*names)[i][length++] = (char)c;
    }
    fclose(file);
    return rows;
}

/* Each hidden state leans toward a few words. */
static model made_up_model(void) {
    model m = {.words = 50257, .prompts = 4};
    m.weights = host_alloc(m.words * WIDTH, sizeof(float));
    m.hidden = host_alloc(m.prompts * WIDTH, sizeof(float));
    m.word = host_alloc(m.words, LINE);
    m.prompt = host_alloc(m.prompts, LINE);
    uint64_t state = 1;
    for (size_t i = 0; i < m.words * WIDTH; i++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        m.weights[i] = (float)(state >> 40) * 0x1p-25F - 0.25F;
    }
    for (size_t w = 0; w < m.words; w++)
        snprintf(m.word[w], LINE, "#%zu", w);
    for (size_t p = 0; p < m.prompts; p++) {
        snprintf(m.prompt[p], LINE, "made-up state %zu", p);
        for (size_t i = 0; i < (size_t)3 * WIDTH; i++)
            m.hidden[p * WIDTH + i % WIDTH] += 0.8F * m.weights[(p + 1) * 1000 * WIDTH + i];
    }
    return m;
}

/* ---- Results ---- */

/* Turns logits into probabilities, in place. */
static float *normalise(const softdot_context *cpu, const model *m, float *logits) {
    const softdot_tensor x =
        softdot_matrix(logits, SOFTDOT_F32, (int64_t)m->prompts, (int64_t)m->words);
    check(softdot_softmax(cpu, &x, &x, NULL, NULL));
    return logits;
}

static void require_the_same_draw(const softdot_context *cpu, const model *m, float *logits,
                                  const int32_t *tokens) {
    const softdot_tensor x =
        softdot_matrix(logits, SOFTDOT_F32, (int64_t)m->prompts, (int64_t)m->words);
    int32_t *own = host_alloc(m->prompts, sizeof *own);
    draw(cpu, &x, own, NULL);
    require(memcmp(own, tokens, m->prompts * sizeof *own) == 0,
            "the CPU draws other tokens from the same logits", "");
    puts("From the GPU's logits, the CPU draws the same tokens.");
    free(own);
}

static void print_top(const model *m, const float *probabilities, const int32_t *tokens) {
    for (size_t p = 0; p < m->prompts; p++) {
        const float *row = probabilities + p * m->words;
        printf("\n%s -> %s\n", m->prompt[p], tokens[p] < 0 ? "no token" : m->word[tokens[p]]);
        float ceiling = INFINITY;
        for (int rank = 0; rank < TOP; rank++) {
            size_t best = m->words;
            for (size_t w = 0; w < m->words; w++)
                if (row[w] < ceiling && (best == m->words || row[w] > row[best]))
                    best = w;
            if (best == m->words)
                break;
            ceiling = row[best];
            printf("  %5.1f%% %s", 100 * ceiling, m->word[best]);
        }
    }
    printf("\n\n");
}

/* The same layer in float64, rounded at the very end. */
static float *predict_in_float64(const model *m, const float *weights) {
    float *probabilities = host_alloc(m->prompts * m->words, sizeof(float));
    double *logits = host_alloc(m->words, sizeof(double));
    for (size_t p = 0; p < m->prompts; p++) {
        double max = -INFINITY, sum = 0;
        for (size_t w = 0; w < m->words; w++) {
            logits[w] = 0;
            for (size_t k = 0; k < WIDTH; k++)
                logits[w] += (double)m->hidden[p * WIDTH + k] * weights[w * WIDTH + k];
            max = fmax(max, logits[w]);
        }
        for (size_t w = 0; w < m->words; w++)
            sum += exp(logits[w] - max);
        for (size_t w = 0; w < m->words; w++)
            probabilities[p * m->words + w] = (float)(exp(logits[w] - max) / sum);
    }
    free(logits);
    return probabilities;
}

/* Prints how far two predictions are apart, frees the second, and returns the largest difference.
 */
static double compare(const model *m, const float *ours, float *other, const char *name) {
    double largest = 0, total = 0;
    for (size_t i = 0; i < m->prompts * m->words; i++) {
        largest = fmax(largest, fabs((double)ours[i] - other[i]));
        total += fabs((double)ours[i] - other[i]);
    }
    printf("against %-34s largest difference %.1e, mean total variation %.1e\n", name, largest,
           total / 2 / (double)m->prompts);
    free(other);
    return isnan(total) ? INFINITY : largest;
}

int main(int argc, char **argv) {
    require(argc == 1 || (argc == 2 && argv[1][0] != '-'), "usage: lm_head [FOLDER]", "");
    model m;
    if (argc == 2) {
        m.words = read_rows(argv[1], "weights", &m.weights, &m.word);
        m.prompts = read_rows(argv[1], "hidden", &m.hidden, &m.prompt);
    } else {
        m = made_up_model();
    }

    softdot_context *ctx, *cpu;
    check(softdot_create("auto", NULL, &ctx));
    check(softdot_create("cpu", NULL, &cpu));
    int32_t *tokens = host_alloc(2 * m.prompts, sizeof *tokens);
    float *rounded = host_alloc(m.words * WIDTH, sizeof(float));
    float *ours = predict(ctx, &m, tokens, rounded), *on_cpu = NULL;
    if (strncmp(softdot_describe(ctx), "cpu", 3) != 0) {
        on_cpu = normalise(cpu, &m, predict(cpu, &m, tokens + m.prompts, NULL));
        require_the_same_draw(cpu, &m, ours, tokens);
    }

    print_top(&m, normalise(cpu, &m, ours), tokens);
    double error = on_cpu ? compare(&m, ours, on_cpu, "the CPU:") : 0;
    error = fmax(error, compare(&m, ours, predict_in_float64(&m, rounded),
                                "float64 on the quantised weights:"));
    compare(&m, ours, predict_in_float64(&m, m.weights), "the unquantised model:");

    void *memory[] = {ours, tokens, rounded, m.weights, m.hidden, m.word, m.prompt};
    for (size_t i = 0; i < sizeof memory / sizeof memory[0]; i++)
        free(memory[i]);
    softdot_destroy(cpu);
    softdot_destroy(ctx);
    require(error < 1e-4, "the probabilities are further off than f32 sums explain", "");
    return EXIT_SUCCESS;
}
