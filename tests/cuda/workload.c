#include "tests/cuda/workload.h"

#include "backends/formats.h"

#define ROWS INT64_C(1536)
#define DEPTH INT64_C(2048)
#define SLOT_BYTES (ROWS * DEPTH * 4) /* each large call writes one, or parts of one */
#define OUTPUT_BYTES ((size_t)((LARGE_CALLS + 1) * SLOT_BYTES))

/* The steps of a model share the last slot. */
#define TOKENS 40
#define CHOICES 2
#define MOST_VIEWS 16
#define VIEW_BYTES (INT64_C(128) << 10)
#define MOST_OUTPUTS 3
_Static_assert(VIEW_BYTES *MOST_OUTPUTS *MODEL_CALLS <= SLOT_BYTES, "their outputs must fit");

static void *input;    /* bf16 [ROWS, DEPTH] */
static void *integers; /* a `choices` */
static uint64_t serial_checksum;

static char *slot(const workload *w, int call) {
    return w->outputs + call * SLOT_BYTES;
}

static softdot_status queue_softmax(const workload *w, int call, const softdot_exec *exec) {
    softdot_softmax_options o = SOFTDOT_SOFTMAX_OPTIONS_INIT;
    const int64_t rows = ROWS * DEPTH / 8;
    const softdot_tensor x = softdot_matrix(input, SOFTDOT_BF16, rows, 8),
                         y = softdot_matrix(slot(w, call), SOFTDOT_F32, rows, 8);
    const softdot_tensor max = softdot_matrix(slot(w, 3), SOFTDOT_F64, 1, 8),
                         sum = softdot_matrix(slot(w, 3) + 64, SOFTDOT_F64, 1, 8);
    o.axis = call == 5 ? 1 : 0;
    o.reproducible = call == 2;
    o.causal = call == 5;
    switch (call) {
    case 1: return softdot_softmax_backward(w->ctx, &x, &x, &y, &o, exec);
    case 3: return softdot_softmax_stats(w->ctx, &x, &max, &sum, &o, exec);
    case 4: return softdot_softmax_finish(w->ctx, &x, &max, &sum, &y, &o, exec);
    default: return softdot_softmax(w->ctx, &x, &y, &o, exec);
    }
}

/* What call 6 or 7 quantises. */
static softdot_operand weights_of(const workload *w, int call) {
    softdot_operand q =
        softdot_operand_matrix(slot(w, call), slot(w, call) + SLOT_BYTES / 2,
                               call == 6 ? SOFTDOT_E2M1 : SOFTDOT_NVFP4, ROWS, DEPTH);
    if (call == 7)
        q.tensor_scale = softdot_matrix(slot(w, call) + SLOT_BYTES / 4, SOFTDOT_F32, 1, 1);
    return q;
}

static softdot_status queue_gradients(const workload *w, int call, const softdot_exec *exec) {
    const softdot_operand b = weights_of(w, 6);
    const softdot_tensor dc = softdot_matrix(input, SOFTDOT_BF16, 100, ROWS),
                         da = softdot_matrix(slot(w, call), SOFTDOT_BF16, 100, DEPTH),
                         dbias =
                             softdot_matrix(slot(w, call) + SLOT_BYTES / 2, SOFTDOT_F32, 1, ROWS);
    return softdot_scaled_dot_backward(w->ctx, NULL, &b, &dc, &da, NULL, &dbias, NULL, exec);
}

/* Each of these is in range, whether as a target, an offset, an expert or a seed. */
typedef struct choices {
    int64_t wide[TOKENS * CHOICES];
    int32_t narrow[TOKENS];
} choices;

static _Thread_local struct {
    char *output;
    int count;
    softdot_tensor views[MOST_VIEWS];
    softdot_operand operands[MOST_VIEWS];
} made;

static const softdot_tensor *make_view(const char *name, bool is_output, softdot_dtype dtype,
                                       int rank, const int64_t *extents) {
    (void)name;
    choices *own = integers;
    void *data = is_output              ? made.output
                 : dtype == SOFTDOT_I64 ? (void *)own->wide
                 : dtype == SOFTDOT_I32 ? (void *)own->narrow
                                        : input;
    made.output += is_output ? VIEW_BYTES : 0;
    made.views[made.count] = softdot_contiguous(data, dtype, rank, extents);
    return &made.views[made.count++];
}

static const softdot_operand *make_floats(const char *name, int rank, const int64_t *extents) {
    softdot_operand *o = &made.operands[made.count];
    *o = (softdot_operand)SOFTDOT_OPERAND_INIT;
    o->elements = *make_view(name, false, SOFTDOT_BF16, rank, extents);
    return o;
}

static softdot_status queue_model_call(const workload *w, int which, const softdot_exec *exec) {
    made.output = slot(w, LARGE_CALLS) + VIEW_BYTES * MOST_OUTPUTS * which;
    made.count = 0;
    return model_call(w->ctx, which,
                      &(model_maker){TOKENS, 200, 64, CHOICES, make_view, make_floats}, exec);
}

softdot_status queue_call(const workload *w, int call) {
    const softdot_exec exec = {.size = sizeof exec, .stream = w->stream};
    if (call >= LARGE_CALLS)
        return queue_model_call(w, call - LARGE_CALLS, &exec);
    if (call < 6)
        return queue_softmax(w, call, &exec);
    if (call == 13)
        return queue_gradients(w, call, &exec);
    const softdot_operand q = weights_of(w, call == 7 || call == 8 || call == 12 ? 7 : 6);
    const softdot_tensor x =
        softdot_matrix(call == 8 ? slot(w, call) : input, SOFTDOT_BF16, ROWS, DEPTH);
    if (call <= 8)
        return call == 8 ? softdot_dequantize(w->ctx, &q, &x, NULL, &exec)
                         : softdot_quantize(w->ctx, &x, &q, NULL, &exec);
    /* Few tokens as they are and in planes, then more, and then enough for cuBLASLt. */
    const int64_t tokens[] = {3, 5, 500, ROWS}, m = tokens[call - 9];
    const softdot_operand a =
        softdot_operand_matrix(input, NULL, call == 10 ? SOFTDOT_F16 : SOFTDOT_BF16, m, DEPTH);
    const softdot_tensor c =
        softdot_matrix(slot(w, call), call == 12 ? SOFTDOT_F16 : SOFTDOT_F32, m, ROWS);
    return softdot_scaled_dot(w->ctx, &a, &q, &c, NULL, &exec);
}

void queue_every_call(const workload *w) {
    for (int call = 0; call < WORKLOAD_CALLS; call++)
        CHECK_OK(queue_call(w, call));
}

void clear_outputs(const workload *w) {
    CHECK_CUDA(cudaMemsetAsync(w->outputs, 0, OUTPUT_BYTES, w->stream));
}

uint64_t checksum_of_outputs(const workload *w) {
    uint64_t *words = allocate(OUTPUT_BYTES), sum = 0;
    CHECK_OK(softdot_copy(target, words, w->outputs, OUTPUT_BYTES, w->stream));
    for (size_t i = 0; i < OUTPUT_BYTES / sizeof *words; i++)
        sum = (sum ^ sum >> 29 ^ words[i]) * 0x100000001B3;
    free(words);
    return sum;
}

void check_outputs(const workload *w) {
    CHECK(checksum_of_outputs(w) == serial_checksum, "the bits are not those of a serial run");
}

static void upload_choices(void) {
    choices own;
    for (int i = 0; i < COUNT(own.wide); i++)
        own.wide[i] = i % 3;
    for (int i = 0; i < COUNT(own.narrow); i++)
        own.narrow[i] = 15 * (i + 1) % 200;
    CHECK_OK(softdot_alloc(target, sizeof own, &integers));
    CHECK_OK(softdot_copy(target, integers, &own, sizeof own, NULL));
}

static void run_serially(workload w) {
    upload_choices();
    uint16_t *values = allocate(2 * ROWS * DEPTH);
    for (int64_t i = 0; i < ROWS * DEPTH; i++)
        values[i] = sd_to_bf16((float)random_normal());
    CHECK_OK(softdot_alloc(target, 2 * ROWS * DEPTH, &input));
    CHECK_OK(softdot_copy(target, input, values, 2 * ROWS * DEPTH, NULL));
    free(values);
    w.ctx = target;
    for (int call = 0; call < WORKLOAD_CALLS; call++) {
        CHECK_OK(queue_call(&w, call));
        CHECK_CUDA(cudaDeviceSynchronize());
    }
    serial_checksum = checksum_of_outputs(&w);
    CHECK(serial_checksum != 0, "nothing was written");
    clear_outputs(&w);
}

workload make_workload(const softdot_context *ctx) {
    workload w = {.ctx = ctx};
    void *memory;
    CHECK_CUDA(cudaStreamCreateWithFlags(&w.stream, cudaStreamNonBlocking));
    CHECK_OK(softdot_alloc(target, OUTPUT_BYTES, &memory));
    w.outputs = memory;
    clear_outputs(&w);
    if (!input)
        run_serially(w);
    return w;
}

void free_workload(workload *w) {
    CHECK_OK(softdot_free(target, w->outputs));
    CHECK_CUDA(cudaStreamDestroy(w->stream));
}
