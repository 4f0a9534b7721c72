/* Each way to compute a scaled dot on a GPU. */
#include "tests/cuda/routes.h"
#include "tests/cuda/workload.h"
#include "tests/mx/product.h"

/* Either operand may have a batch. */
static shape batch_of(int64_t batch, int64_t rows, int64_t k) {
    return batch > 1 && random_below(4) ? SHAPE(batch, rows, k) : SHAPE(rows, k);
}

static void check_with_any_output(operand a, operand b) {
    product p = make_product(
        a, b, (softdot_dtype)ONE_OF(SOFTDOT_F32, SOFTDOT_F32, SOFTDOT_BF16, SOFTDOT_F16),
        (layout)ONE_OF(DENSE, DENSE, PADDED, SHIFTED, TRANSPOSED, SCATTERED));
    p.random = true;
    if (random_below(2))
        add_any_bias(&p);
    check_product(&p);
    free_product(&p);
}

static void wgmma_small_at_every_edge(void) {
    for (int trial = 0; trial < (on_hopper() ? 210 : 0); trial++) {
        force(SMALL, 0, 0);
        const int64_t k = ONE_OF(32, 96, 128, 160, 672), batch = ONE_OF(1, 1, 2);
        operand both[2];
        for (int i = 0; i < 2; i++) {
            const softdot_dtype dtype =
                !i && trial >= 147 ? SOFTDOT_F16 : operand_types[(i ? trial : trial / 7) % 7];
            const bool across = sd_is_mx(dtype) && random_below(2);
            const int64_t rows = across ? ONE_OF(4, 60, 64, 68, 132) : ONE_OF(1, 63, 64, 65, 130);
            both[i] = plain_operand(dtype, batch_of(batch, rows, k),
                                    across ? TRANSPOSED : (layout)ONE_OF(DENSE, PADDED));
        }
        check_with_any_output(both[0], both[1]);
    }
    if (on_hopper())
        check_reached("dot_wgmma_small");
    force(PLANNED, 0, 0);
}

/* Of every MX type in both layouts, and then of every other storage. */
enum { WEIGHT_KINDS = 2 * MX_TYPES + STORAGE_TYPES };

static operand weights_of_kind(int kind, shape s) {
    const layout l = kind / MX_TYPES == 1 ? TRANSPOSED : (layout)ONE_OF(DENSE, DENSE, PADDED);
    if (kind >= 2 * MX_TYPES)
        return random_stored(storage_types[kind - 2 * MX_TYPES], s, l);
    operand o = make_operand(operand_types[kind % MX_TYPES], s, l, true, INPUT);
    if (random_below(4) == 0) {
        swizzle_scales(&o, (layout)ONE_OF(DENSE, DENSE, SHIFTED));
    } else if (random_below(2)) {
        const shape scales = shape_of(&o.scales);
        free_array(&o.scales);
        o.scales = make_array(SOFTDOT_E8M0, scales, (layout)ONE_OF(DENSE, DENSE, SHIFTED), INPUT);
    }
    fill_operand(&o);
    return o;
}

static operand random_fp8(shape s) {
    operand o = make_fp8(s, (layout)ONE_OF(DENSE, DENSE, PADDED), (softdot_dtype)0, INPUT);
    fill_operand(&o);
    return o;
}

static operand any_tokens(shape s) {
    switch (random_below(6)) {
    case 0:
        return random_operand(operand_types[random_below(OPERAND_TYPES)], s,
                              (layout)random_below(LAYOUTS));
    case 1: return random_stored(storage_types[random_below(STORAGE_TYPES)], s, DENSE);
    case 2: return random_below(2) ? random_fp8(s) : plain_operand(SOFTDOT_F16, s, DENSE);
    default: return plain_operand(SOFTDOT_BF16, s, (layout)ONE_OF(DENSE, PADDED));
    }
}

static void stream_at_every_edge(void) {
    forget_kernels();
    for (int trial = 0; trial < 24 * (WEIGHT_KINDS + 2); trial++) {
        const int kind = trial % (WEIGHT_KINDS + 2), columns = 8 << trial / (WEIGHT_KINDS + 2) % 3;
        force(STREAM, columns, (int)ONE_OF(1, 1, 2, 3, 8));
        forced.row_warps = (int)ONE_OF(1, 2, 3, 7, SD_STREAM_WARPS - 2);
        forced.chains = 1 + (int)random_below(sd_min((SD_STREAM_WARPS - 2) / forced.row_warps, 8));
        forced.swapped = random_below(3) == 0;
        forced.small_pieces = random_below(4) == 0;
        const int64_t k = ONE_OF(32, 96, 128, 160, 640, 1184, 2048), batch = ONE_OF(1, 1, 1, 3);
        operand tokens = any_tokens(
            batch_of(batch, ONE_OF(1, 5, columns - 1, columns, columns + 1, 2 * columns + 3), k));
        const shape s = batch_of(batch, ONE_OF(1, 17, 32, 100, 129, 224, 304), k);
        operand weights = kind < WEIGHT_KINDS ? weights_of_kind(kind, s) : random_fp8(s);
        check_with_any_output(forced.swapped ? weights : tokens, forced.swapped ? tokens : weights);
    }
    check_reached("dot_stream");
    force(PLANNED, 0, 0);
}

/* Their scales go round in a ring, whose size depends on the chains. */
static void stream_on_long_rows(void) {
    for (int trial = 0; trial < 12; trial++) {
        force(STREAM, 8 << trial % 3, 1);
        forced.chains = (int[]){1, 2, 3, 5}[trial / 3];
        const int64_t k = 512 * (17 + random_below(8));
        check_random(plain_operand(SOFTDOT_BF16, SHAPE(7, k), DENSE),
                     checkpoint_weights(trial % 3, SHAPE(150, k)), SOFTDOT_F32, DENSE);
    }
    force(PLANNED, 0, 0);
}

enum { WIDTHS = SD_WGMMA_COLUMNS / 16 };

static int any_weight_rows(int columns) {
    return 64 + 64 * (int)random_below(SD_WGMMA_ROWS_FOR(columns) / 64);
}

static void wgmma_at_every_edge(void) {
    forget_kernels();
    for (int trial = 0; trial < (on_hopper() ? WIDTHS * 3 * (MX_TYPES + 2) : 0); trial++) {
        const int kind = trial % (MX_TYPES + 2),
                  columns = 16 + 16 * (trial / (MX_TYPES + 2) % WIDTHS);
        force(WGMMA, columns, (int)ONE_OF(1, 1, 1, 2, 3, 8));
        forced.weight_rows = any_weight_rows(columns);
        forced.swapped = random_below(4) == 0;
        forced.small_pieces = random_below(4) == 0;
        const int64_t k = ONE_OF(32, 96, 128, 192, 640, 1184, 1600), batch = ONE_OF(1, 1, 1, 3);
        const int64_t m = ONE_OF(5, columns - 1, columns, columns, columns + 1, 2 * columns + 20);
        operand tokens = any_tokens(batch_of(batch, m, k));
        const shape s = batch_of(batch, ONE_OF(1, 18, 126, 256, 129, 300), k);
        operand weights = kind < MX_TYPES    ? weights_of_kind(kind, s)
                          : kind == MX_TYPES ? random_stored(SOFTDOT_NVFP4, s, DENSE)
                                             : random_fp8(s);
        check_with_any_output(forced.swapped ? weights : tokens, forced.swapped ? tokens : weights);
    }
    CHECK(!on_hopper() || was_reached("dot_wgmma"), "no case reached the kernel");
    force(PLANNED, 0, 0);
}

/* These have a version of the kernel for each width. */
static void wgmma_on_plain_products(void) {
    for (int trial = 0; trial < (on_hopper() ? 3 * WIDTHS * CHECKPOINT_KINDS : 0); trial++) {
        const int columns = 16 + 16 * (trial / CHECKPOINT_KINDS % WIDTHS);
        force(WGMMA, columns, 1 + trial / CHECKPOINT_KINDS / WIDTHS);
        forced.weight_rows = any_weight_rows(columns);
        const int64_t k = ONE_OF(384, 416, 448, 1184, 1216),
                      m = ONE_OF(columns - 3, columns, 2 * columns + 5);
        product p = make_product(
            plain_operand(SOFTDOT_BF16, SHAPE(m, k), DENSE),
            checkpoint_weights(trial % CHECKPOINT_KINDS, SHAPE(ONE_OF(18, 256, 300), k)),
            (softdot_dtype)ONE_OF(SOFTDOT_F32, SOFTDOT_BF16, SOFTDOT_F16), DENSE);
        p.random = true;
        if (random_below(2))
            add_bias(&p, p.c.view.dtype, 1, DENSE);
        check_product(&p);
        free_product(&p);
    }
    force(PLANNED, 0, 0);
}

/* Each row has its own range of scales, and some blocks stand far above or below it. */
static void spread_scales(operand *o, int64_t rows) {
    const softdot_dtype type = o->elements.view.dtype;
    const int64_t count = type == SOFTDOT_FP8 ? o->scales.count : block_count(o);
    for (int64_t i = 0; i < count && type != SOFTDOT_NVFP4; i++) {
        const int exponent =
            (int)(random_below(40) ? i * rows / count * 5 % 16 - 4 : random_below(220) - 127);
        if (type == SOFTDOT_FP8)
            set_value(&o->scales, i, ldexp(get_value(&o->scales, i), exponent + 8));
        else
            set_scale(o, i, 127 + exponent);
    }
    for (int64_t i = 0; i < o->tensor_scale.count; i++)
        set_value(&o->tensor_scale, i,
                  random_below(8) ? ldexp(1.3, (int)random_below(235) - 135) : INFINITY);
}

/* A warp takes a longer way through each turn in which some scale is too large for the short one.
 */
static void wgmma_with_scales_far_apart(void) {
    for (int trial = 0; trial < (on_hopper() ? 8 * (MX_TYPES + CHECKPOINT_KINDS) : 0); trial++) {
        const int kind = trial / 8, columns = (int)ONE_OF(16, 96, 128, 192);
        force(WGMMA, columns, 1 + trial % 2);
        const shape s = SHAPE(200, ONE_OF(1184, 1664));
        operand weights =
            kind < MX_TYPES ? weights_of_kind(kind, s) : checkpoint_weights(kind - MX_TYPES, s);
        spread_scales(&weights, 200);
        product p = make_product(plain_operand(SOFTDOT_BF16, SHAPE(columns, s.extent[1]), DENSE),
                                 weights, SOFTDOT_F32, DENSE);
        check_product(&p);
        free_product(&p);
    }
    force(PLANNED, 0, 0);
}

/* More tiles than multiprocessors, so that each block takes several in turn. */
static void wgmma_goes_on_to_further_tiles(void) {
    for (int i = 0; i < (on_hopper() ? 6 : 0); i++) {
        force(WGMMA, (int[]){16, 64, 160}[i % 3], 1);
        forced.weight_rows = 64 + 64 * (i % 2);
        check_dense(i < 3 ? SOFTDOT_BF16 : SOFTDOT_F16, operand_types[i], 300 + i, 8000 + 2 * i,
                    ONE_OF(96, 384, 1184));
    }
    /* On an H100, the tiles of the second wave are shorter. */
    for (int rows = 128; rows <= (on_hopper() ? 256 : 0); rows += 64) {
        force(WGMMA, 16, 1);
        forced.weight_rows = rows;
        check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, 61,
                    33 * (INT64_C(2) * rows - 64) - 2 * random_below(32), 160);
    }
    force(PLANNED, 0, 0);
}

static void wgmma_with_a_tail(void) {
    for (int trial = 0; trial < (on_hopper() ? 4 * CHECKPOINT_KINDS : 0); trial++) {
        force(WGMMA, (int)ONE_OF(16, 80, 160), 1);
        forced.tail_splits = 1 + trial / CHECKPOINT_KINDS;
        const int64_t k = ONE_OF(512, 1184);
        check_with_any_output(
            plain_operand(SOFTDOT_BF16, SHAPE(ONE_OF(13, 149), k), DENSE),
            checkpoint_weights(trial % CHECKPOINT_KINDS, SHAPE(ONE_OF(258, 384, 500), k)));
    }
    force(PLANNED, 0, 0);
}

static void wgmma_bf16_at_every_edge(void) {
    forget_kernels();
    for (int trial = 0; trial < (on_hopper() ? 96 : 0); trial++) {
        force(WGMMA_BF16, 0, 0);
        forced.small_pieces = random_below(4) == 0;
        const int64_t k = ONE_OF(8, 64, 72, 256, 328, 1184), batch = ONE_OF(1, 1, 1, 3);
        const shape of_a = batch_of(batch, ONE_OF(1, 8, 63, 72, 128, 136, 200, 264, 520), k),
                    of_b = batch_of(batch, ONE_OF(8, 64, 72, 129, 256, 264, 520), k);
        check_with_any_output(
            trial % 8 == 7 ? random_operand(SOFTDOT_E4M3, of_a, DENSE)
                           : plain_operand(SOFTDOT_BF16, of_a, trial % 2 ? TRANSPOSED : DENSE),
            plain_operand(SOFTDOT_BF16, of_b, trial / 2 % 2 ? TRANSPOSED : DENSE));
    }
    /* Each block takes several tiles, alone and in pairs. */
    for (int i = 0; i < (on_hopper() ? 2 : 0); i++) {
        force(WGMMA_BF16, 0, 0);
        check_random(plain_operand(SOFTDOT_BF16, SHAPE(i ? 600 : 100, 200), DENSE),
                     plain_operand(SOFTDOT_BF16, SHAPE(i ? 9000 : 40000, 200), DENSE), SOFTDOT_BF16,
                     DENSE);
    }
    if (on_hopper())
        check_reached("dot_wgmma_bf16");
    force(PLANNED, 0, 0);
}

static void cublas_at_every_edge(void) {
    const bool library = library_level();
    for (int trial = 0; trial < (library ? 2 * OPERAND_TYPES * OPERAND_TYPES : 0); trial++) {
        force(LIBRARY, 0, 0);
        forced.swapped = random_below(6) == 0;
        forced.small_pieces = random_below(3) == 0;
        const int64_t k = ONE_OF(1, 33, 64, 70, 96, 256), batch = ONE_OF(1, 1, 3);
        operand both[2];
        for (int i = 0; i < 2; i++)
            both[i] = random_operand(
                operand_types[(i ? trial : trial / OPERAND_TYPES) % OPERAND_TYPES],
                batch_of(batch, ONE_OF(1, 7, 64, 255, 256, 257, 520), k),
                (layout)ONE_OF(DENSE, DENSE, TRANSPOSED, TRANSPOSED, PADDED, SHIFTED, SCATTERED));
        check_with_any_output(both[0], both[1]);
    }
    for (int trial = 0; trial < (library ? 24 : 0); trial++) {
        force(LIBRARY, 0, 0);
        forced.swapped = trial / 2 % 2;
        const int64_t k = ONE_OF(32, 96, 256);
        const shape s = SHAPE(ONE_OF(7, 64, 257), k);
        check_with_any_output(plain_operand(SOFTDOT_F16, SHAPE(ONE_OF(1, 64, 255), k),
                                            (layout)ONE_OF(DENSE, TRANSPOSED, SHIFTED)),
                              trial % 2 ? plain_operand(SOFTDOT_F16, s, DENSE)
                                        : random_stored(SOFTDOT_NVFP4, s, DENSE));
    }
    const char *const kernels[] = {"dot_cublas_bf16", "dot_cublas_f16", "dot_cublas_f32"};
    for (int i = 0; i < COUNT(kernels) && library; i++)
        check_reached(kernels[i]);
    force(PLANNED, 0, 0);
}

/* Tensor cores cut their sums, and the normwise bound reaches to this K. */
static void long_sums_on_each_route(void) {
    const softdot_dtype pairs[][2] = {{SOFTDOT_BF16, SOFTDOT_BF16},
                                      {SOFTDOT_BF16, SOFTDOT_E4M3},
                                      {SOFTDOT_BF16, SOFTDOT_INT8},
                                      {SOFTDOT_E4M3, SOFTDOT_INT8},
                                      {SOFTDOT_E3M2, SOFTDOT_E5M2}};
    for (int variant = 0; variant < 4 * COUNT(pairs); variant++) {
        const route r = (route)(STREAM + variant % 4);
        force(r, r == STREAM ? 32 : 128, 1);
        forced.chains = 1;
        check_random(
            plain_operand(pairs[variant / 4][0], SHAPE(r == LIBRARY ? 1024 : 128, 8192), DENSE),
            plain_operand(pairs[variant / 4][1],
                          SHAPE(r == LIBRARY ? 1535 + variant / 4 % 2 : 128, 8192), DENSE),
            SOFTDOT_F32, DENSE);
    }
    force(PLANNED, 0, 0);
}

static void check_fast(softdot_dtype a, softdot_dtype b, int64_t m, int64_t n, int64_t k) {
    product p = make_product(plain_operand(a, SHAPE(m, k), DENSE),
                             plain_operand(b, SHAPE(n, k), DENSE), SOFTDOT_F32, DENSE);
    p.random = p.fast = true;
    set_code(&p.a.scales, p.a.scales.count / 2, 255);
    if (b == SOFTDOT_E4M3)
        set_code(&p.b.elements, 3 * k + 1, 0xFF);
    check_product(&p);
    /* An element of the same product in exact precision tells FP8 from its fallback. */
    if (strcmp(p.kernel, "dot_cublas_fp8") == 0 && k >= 512) {
        int64_t same = 0;
        for (int64_t j = 0; j < n; j++)
            same += fabs(get_value(&p.c, j) / get_value(&p.cpu, j) - 1) < 2e-6;
        CHECK(same < n / 2, "the result is too exact to have come from FP8 tensor cores");
    }
    free_product(&p);
}

static void fast_precision(void) {
    const bool fp8 = library_level() == SD_LIBRARY_FP8 && on_hopper();
    force(LIBRARY, 0, 0);
    for (int pair = 0; pair < MX_TYPES * MX_TYPES; pair++) {
        forced.small_pieces = pair % 5 == 0;
        check_fast(operand_types[pair / MX_TYPES], operand_types[pair % MX_TYPES],
                   ONE_OF(8, 132, 300), ONE_OF(16, 144, 272),
                   pair % 7 ? ONE_OF(32, 96, 2080) : 8192);
    }
    if (fp8)
        check_reached("dot_cublas_fp8");
    force(PLANNED, 0, 0);
}

static const char *kernel_for(softdot_dtype a_type, int64_t m, int64_t n, int64_t k) {
    static void *memory;
    if (!memory)
        CHECK_OK(softdot_alloc(target, 1 << 30, &memory));
    char *at = memory;
    const softdot_operand a = softdot_operand_matrix(at, a_type == SOFTDOT_BF16 ? NULL : at, a_type,
                                                     m, k),
                          b = softdot_operand_matrix(at, at, SOFTDOT_E2M1, n, k);
    const softdot_tensor c = softdot_matrix(at + (1 << 29), SOFTDOT_F32, m, n);
    softdot_plan plan;
    const softdot_exec exec = dry_run(&plan);
    return CHECK_OK(softdot_scaled_dot(target, &a, &b, &c, NULL, &exec)) ? plan.kernel : "";
}

/* The planner's own choices, on both sides of the first change to each kernel. */
static void both_sides_of_each_threshold(void) {
    const int64_t n = 4096, k = 1024;
    for (int variant = 0; variant < 2; variant++) {
        const softdot_dtype a = variant ? SOFTDOT_E4M3 : SOFTDOT_BF16;
        forget_kernels();
        for (int64_t m = 1; m < 4000; m++)
            if (!was_reached(kernel_for(a, m, n, k))) {
                check_dense(a, SOFTDOT_E2M1, m, n, k);
                check_dense(a, SOFTDOT_E2M1, m - 1, n, k);
            }
    }
}

typedef struct queued {
    product p;
    softdot_operand a, b;
    softdot_tensor c;
} queued;

/* The host's copy of c then holds the checked result, and the GPU's is cleared. */
static queued checked_once(route r) {
    force(r, 32, 2);
    queued q = {.p = make_product(plain_operand(SOFTDOT_E4M3, SHAPE(40, 512), DENSE),
                                  plain_operand(SOFTDOT_E2M1, SHAPE(200, 512), DENSE), SOFTDOT_F32,
                                  DENSE)};
    check_product(&q.p);
    q.a = upload_operand(&q.p.a), q.b = upload_operand(&q.p.b), q.c = upload(&q.p.c);
    CHECK_CUDA(cudaMemset(q.c.data, 0, sizeof(float) * (size_t)q.p.c.count));
    CHECK_CUDA(cudaDeviceSynchronize());
    return q;
}

static void graphs_replay_the_same_bits(void) {
    for (route r = STREAM; r <= LIBRARY; r++) {
        queued q = checked_once(r);
        softdot_exec exec = SOFTDOT_EXEC_INIT;
        cudaStream_t stream;
        cudaGraph_t graph;
        cudaGraphExec_t replay;
        CHECK_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        exec.stream = stream;
        CHECK_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        CHECK_OK(softdot_scaled_dot(target, &q.a, &q.b, &q.c, NULL, &exec));
        CHECK_CUDA(cudaStreamEndCapture(stream, &graph));
        CHECK_CUDA(cudaGraphInstantiate(&replay, graph, 0));
        for (int round = 0; round < 3; round++)
            CHECK_CUDA(cudaGraphLaunch(replay, stream));
        CHECK_CUDA(cudaStreamSynchronize(stream));
        check_unchanged(&q.p.c);
        CHECK_CUDA(cudaGraphExecDestroy(replay));
        CHECK_CUDA(cudaGraphDestroy(graph));
        CHECK_CUDA(cudaStreamDestroy(stream));
        free_product(&q.p);
    }
    force(PLANNED, 0, 0);
}

/* This is what compute-sanitizer runs. */
static void each_kernel_once(void) {
    force(MMA, 0, 0);
    check_dense(SOFTDOT_E4M3, SOFTDOT_E2M1, 3, 70, 200);
    check_dense(SOFTDOT_BF16, SOFTDOT_E3M2, 40, 70, 200);
    check_dense(SOFTDOT_E5M2, SOFTDOT_INT8, 1300, 700, 130);
    check_dense(SOFTDOT_F32, SOFTDOT_E2M1, 40, 70, 200);
    check_random(random_stored(SOFTDOT_NVFP4, SHAPE(40, 96), DENSE),
                 random_stored(SOFTDOT_E2M1_GGUF, SHAPE(70, 96), DENSE), SOFTDOT_F32, DENSE);
    check_reached("dot_mma");
    for (int kind = 0; kind < WEIGHT_KINDS; kind++) {
        force(STREAM, 8 << kind % 3, 1 + kind % 2);
        check_random(any_tokens(SHAPE(11, 2336)), weights_of_kind(kind, SHAPE(70 + kind, 2336)),
                     SOFTDOT_F32, DENSE);
    }
    for (int i = 0; i < MX_TYPES; i++) {
        force(WGMMA, 32 << i % 3, 1 + i % 2);
        check_dense(operand_types[OPERAND_TYPES - 1 - i], operand_types[i], 37, 130, 2336);
    }
    force(WGMMA, 48, 2);
    check_dense(SOFTDOT_BF16, SOFTDOT_E2M1, 50, 130, 1152);
    force(WGMMA, 144, 2);
    check_dense(SOFTDOT_BF16, SOFTDOT_E4M3, 140, 130, 1184);
    force(WGMMA, 48, 1);
    check_random(any_tokens(SHAPE(37, 1120)), random_fp8(SHAPE(130, 1120)), SOFTDOT_BF16, DENSE);
    check_random(any_tokens(SHAPE(37, 1120)), random_stored(SOFTDOT_NVFP4, SHAPE(130, 1120), DENSE),
                 SOFTDOT_F32, DENSE);
    force(STREAM, 8, 1);
    check_random(any_tokens(SHAPE(5, 4608)), checkpoint_weights(1, SHAPE(40, 4608)), SOFTDOT_F32,
                 DENSE);
    check_random(any_tokens(SHAPE(5, 1120)), random_fp8(SHAPE(130, 1120)), SOFTDOT_BF16, DENSE);
    force(WGMMA_BF16, 0, 0);
    check_random(plain_operand(SOFTDOT_BF16, SHAPE(200, 392), TRANSPOSED),
                 plain_operand(SOFTDOT_BF16, SHAPE(300, 392), DENSE), SOFTDOT_F32, DENSE);
    force(SMALL, 0, 0);
    check_random(plain_operand(SOFTDOT_F16, SHAPE(70, 672), DENSE),
                 plain_operand(SOFTDOT_E5M2, SHAPE(68, 672), DENSE), SOFTDOT_F32, DENSE);
    check_random(plain_operand(SOFTDOT_E4M3, SHAPE(70, 672), DENSE),
                 plain_operand(SOFTDOT_E2M1, SHAPE(68, 672), TRANSPOSED), SOFTDOT_F32, DENSE);
    force(LIBRARY, 0, 0);
    check_random(random_operand(SOFTDOT_E2M3, SHAPE(300, 70), TRANSPOSED),
                 random_operand(SOFTDOT_E2M1, SHAPE(64, 70), DENSE), SOFTDOT_F32, DENSE);
    check_dense(SOFTDOT_E4M3, SOFTDOT_E2M1, 64, 64, 96);
    check_dense(SOFTDOT_E4M3, SOFTDOT_E2M1, 9, 259, 96);
    check_random(random_stored(SOFTDOT_E2M1_GGUF, SHAPE(40, 96), DENSE),
                 random_stored(SOFTDOT_NVFP4, SHAPE(64, 96), DENSE), SOFTDOT_F32, DENSE);
    check_fast(SOFTDOT_E2M1, SOFTDOT_E4M3, 64, 64, 96);
    force(PLANNED, 0, 0);
}

static void every_route_rounds_a_bias_once(void) {
    const route routes[] = {MMA, SMALL, STREAM, WGMMA, WGMMA_BF16, LIBRARY};
    for (int i = 0; i < 4 * COUNT(routes); i++) {
        force(routes[i / 4], 32, 1 + i % 2);
        forced.swapped = i / 2 % 2;
        check_bias_rounds_once(i % 2 ? 128 : 24, 256, i % 2 ? 16384 : 1024);
    }
    force(PLANNED, 0, 0);
}

/* Plans with one order of K give a row the same bits, whatever their tiles. */
static void an_order_of_k_fixes_the_bits(void) {
    const sd_k_order orders[] = {{SD_ROUTE_MMA, 1, 1, false},
                                 {SD_ROUTE_STREAM, 1, 3, false},
                                 {SD_ROUTE_STREAM, 2, 2, false},
                                 {SD_ROUTE_WGMMA, 3, 1, false}};
    const int64_t n = 300, k = 8192, rows[] = {1, 9, 20, 70, 200};
    product p = make_product(random_operand(SOFTDOT_E4M3, SHAPE(200, k), DENSE),
                             random_operand(SOFTDOT_E2M1, SHAPE(n, k), DENSE), SOFTDOT_F32, DENSE);
    softdot_operand a = upload_operand(&p.a);
    const softdot_operand b = upload_operand(&p.b);
    softdot_tensor c = upload(&p.c);
    force(PLANNED, 0, 0);
    for (int o = 0; o < (on_hopper() ? 4 : 2); o++)
        for (int i = 0; i < COUNT(rows); i++) {
            forced.order = &orders[o];
            a.elements.shape[0] = a.scales.shape[0] = c.shape[0] = rows[i];
            describe("order %d, %d rows", o, (int)rows[i]);
            CHECK_OK(softdot_scaled_dot(target, &a, &b, &c, NULL, NULL));
            download(&p.c);
            for (int64_t j = 0; j < n; j++) {
                if (i == 0)
                    set_code(&p.cpu, j, get_code(&p.c, j));
                if (!CHECK(get_code(&p.c, j) == get_code(&p.cpu, j), "column %d differs", (int)j))
                    break;
            }
        }
    force(PLANNED, 0, 0);
    free_product(&p);
}

const test_case dot_kernel_cases[] = {
    CASE(every_route_rounds_a_bias_once),
    CASE(an_order_of_k_fixes_the_bits),
    CASE(each_kernel_once),
    CASE(wgmma_small_at_every_edge),
    CASE(stream_at_every_edge),
    CASE(stream_on_long_rows),
    CASE(wgmma_at_every_edge),
    CASE(wgmma_on_plain_products),
    CASE(wgmma_with_scales_far_apart),
    CASE(wgmma_goes_on_to_further_tiles),
    CASE(wgmma_with_a_tail),
    CASE(wgmma_bf16_at_every_edge),
    CASE(cublas_at_every_edge),
    CASE(long_sums_on_each_route),
    CASE(fast_precision),
    CASE(graphs_replay_the_same_bits),
    CASE(both_sides_of_each_threshold),
    END_OF_CASES,
};
