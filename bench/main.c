/* The command line. */
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/timing.h"

#define LARGEST_COUNT 1e12 /* elements, or multiply-adds / 1000 */

static const char usage[] =
    "usage: softdot-bench [OPTION]... [SUITE]...\n"
    "       softdot-bench [OPTION]... --shape SHAPE [--op OP] [--dtype TYPE] ...\n"
    "\n"
    "Checks each result, then times softdot beside a ceiling measured in the same run.\n"
    "\n"
    "  --backend NAME    auto (default), cpu, cuda or cuda:N\n"
    "  --threads N       CPU threads\n"
    "  --repeats N       timed runs of each problem; the default depends on its length\n"
    "  --seed N          for the random suite (default 1)\n"
    "  --json            write JSON to standard output, and the table to standard error\n"
    "  --help\n"
    "\n"
    "One problem:\n"
    "  --shape SHAPE     such as 4096x1024; MxNxK for dot\n"
    "  --op OP           softmax (default), backward, dot, quantize, dequantize or loss\n"
    "  --dtype TYPE      of the input, or of A: f32, f16, bf16, f64, e4m3, e5m2, e3m2, e2m3,\n"
    "                    e2m1 or int8\n"
    "  --b-dtype TYPE    of B (default: as A)\n"
    "  --out-dtype TYPE  of the output\n"
    "  --axis N          of softmax (default -1)\n"
    "  --log             log-softmax\n"
    "  --b-transposed    store B as [K, N]\n"
    "  --fast            the fast precision of dot\n"
    "\n"
    "Suites:\n";

typedef struct settings {
    const char *backend;
    int threads, repeats;
    uint64_t seed;
    bool json;
    workload one;
    const char *one_flag; /* the latest flag that describes `one` */
} settings;

static int parse_number(const char *flag, const char *text, int low, int high) {
    char *end;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < low || value > high)
        fail("--%s is \"%s\", but must be a whole number from %d to %d", flag, text, low, high);
    return (int)value;
}

static int parse_name(const char *flag, const char *text, const char *const *names, int count) {
    for (int i = 0; i < count; i++)
        if (*text && strcmp(text, names[i]) == 0)
            return i;
    fail("--%s is \"%s\"; --help lists its values", flag, text);
}

static softdot_dtype parse_dtype(const char *flag, const char *text) {
    const char *names[SD_DTYPE_LIMIT];
    for (int i = 0; i < SD_DTYPE_LIMIT; i++)
        names[i] =
            sd_is_among((softdot_dtype)i, SD_TYPES_OF(SD_KIND_FLOAT) | SD_TYPES_OF(SD_KIND_MX))
                ? sd_dtype_name((softdot_dtype)i)
                : "";
    return (softdot_dtype)parse_name(flag, text, names, SD_DTYPE_LIMIT);
}

static void parse_shape(const char *text, workload *w) {
    char *end = (char *)text - 1;
    w->rank = 0;
    do {
        const int64_t extent = strtoll(end + 1, &end, 10);
        if (extent < 1 || (*end && *end != 'x') || w->rank == SOFTDOT_MAX_RANK)
            fail("--shape is \"%s\", but must be up to 8 positive numbers joined by x", text);
        w->shape[w->rank++] = extent;
    } while (*end);
}

static void parse_flags(int argc, char **argv, settings *s) {
    /* Capitals describe the one problem. */
    static const struct option flags[] = {
        {"backend", 1, NULL, 'b'},   {"threads", 1, NULL, 't'},      {"repeats", 1, NULL, 'r'},
        {"seed", 1, NULL, 's'},      {"json", 0, NULL, 'j'},         {"help", 0, NULL, 'h'},
        {"shape", 1, NULL, 'S'},     {"op", 1, NULL, 'O'},           {"dtype", 1, NULL, 'D'},
        {"b-dtype", 1, NULL, 'B'},   {"axis", 1, NULL, 'A'},         {"log", 0, NULL, 'L'},
        {"out-dtype", 1, NULL, 'Y'}, {"b-transposed", 0, NULL, 'T'}, {"fast", 0, NULL, 'F'},
        {NULL, 0, NULL, 0}};
    for (int letter, index = 0; (letter = getopt_long(argc, argv, "h", flags, &index)) != -1;) {
        const char *flag = flags[index].name;
        switch (letter) {
        case 'b': s->backend = optarg; break;
        case 't': s->threads = parse_number(flag, optarg, 1, 4096); break;
        case 'r': s->repeats = parse_number(flag, optarg, 1, 1000000); break;
        case 's': s->seed = (uint64_t)parse_number(flag, optarg, 0, INT32_MAX); break;
        case 'j': s->json = true; break;
        case 'S': parse_shape(optarg, &s->one); break;
        case 'O':
            s->one.op =
                (operation)parse_name(flag, optarg, operation_names, COUNT(operation_names));
            break;
        case 'D': s->one.in = parse_dtype(flag, optarg); break;
        case 'B': s->one.b = parse_dtype(flag, optarg); break;
        case 'Y': s->one.out = parse_dtype(flag, optarg); break;
        case 'A':
            s->one.axis = parse_number(flag, optarg, -SOFTDOT_MAX_RANK, SOFTDOT_MAX_RANK - 1);
            break;
        case 'L': s->one.log = true; break;
        case 'T': s->one.b_transposed = true; break;
        case 'F': s->one.fast = true; break;
        case 'h':
            fputs(usage, stdout);
            print_suites(stdout);
            exit(EXIT_SUCCESS);
        default: fail("--help lists the options");
        }
        if (letter < 'a')
            s->one_flag = flag;
    }
}

static workload complete(workload w) {
    const bool softmax = w.op == SOFTMAX || w.op == BACKWARD, dot = w.op == SCALED_DOT;
    if (!softmax && w.rank != 2 + dot)
        fail("--shape must be %s for %s", dot ? "MxNxK" : "ROWSxK", operation_names[w.op]);
    if (w.axis < -w.rank || w.axis >= w.rank)
        fail("--axis is %d, but the shape has %d axes", w.axis, w.rank);
    if ((!softmax && (w.log || w.axis != -1)) || (!dot && (w.b || w.b_transposed || w.fast)))
        fail("--log and --axis are for softmax and backward; --b-dtype, --b-transposed and --fast "
             "are for dot");
    double count = dot ? 1e-3 : 1;
    for (int d = 0; d < w.rank; d++)
        count *= (double)w.shape[d];
    if (count > LARGEST_COUNT)
        fail("--shape is larger than any machine can hold");
    w.axis += w.axis < 0 ? w.rank : 0;
    w.in = w.in ? w.in : dot || w.op == DEQUANTIZE ? SOFTDOT_E4M3 : SOFTDOT_F32;
    w.b = w.b ? w.b : w.in;
    w.out = w.out                     ? w.out
            : softmax || w.op == LOSS ? w.in
            : w.op == QUANTIZE        ? SOFTDOT_E4M3
                                      : SOFTDOT_F32;
    return w;
}

static machine open_machine(const settings *s) {
    machine m = {.repeats = s->repeats};
    softdot_context_options options = SOFTDOT_CONTEXT_OPTIONS_INIT;
    options.threads = s->threads;
    must(softdot_create(s->backend, &options, &m.ctx));
    softdot_plan plan = SOFTDOT_PLAN_INIT;
    const softdot_tensor empty = softdot_matrix(NULL, SOFTDOT_F32, 0, 0);
    must(softdot_softmax(m.ctx, &empty, &empty, NULL,
                         &(softdot_exec){.size = sizeof(softdot_exec), .dry_run = &plan}));
    m.backend = plan.backend;
    m.level = plan.level;
    m.gpu = strcmp(m.backend, "cpu") != 0;
    m.threads = softdot_thread_count(m.ctx);
#ifdef BENCH_HAVE_CUDA
    if (m.gpu)
        gpu_start(m.backend);
#endif
    return m;
}

static result measure(const machine *m, const workload *w, int done, int count) {
    char text[256];
    describe_workload(w, text, sizeof text);
    const bool terminal = isatty(STDERR_FILENO);
    if (terminal)
        fprintf(stderr, "[%d/%d] %s\r", done + 1, count, text);
    const result r = sd_is_other_storage(w->b) || w->b_swizzled ? measure_storage(m, w)
                     : w->op == SCALED_DOT                      ? measure_scaled_dot(m, w)
                     : w->op == LOSS                            ? measure_loss(m, w)
                     : w->op >= QUANTIZE                        ? measure_convert(m, w)
                                                                : measure_softmax(m, w);
    if (terminal)
        fprintf(stderr, "\033[K");
    return r;
}

int main(int argc, char **argv) {
    settings s = {.seed = 1, .one = {.suite = "custom", .axis = -1}};
    parse_flags(argc, argv, &s);
    if (s.one_flag && !s.one.rank)
        fail("--%s needs --shape", s.one_flag);
    workloads list = {NULL, 0};
    if (s.one.rank)
        add_workload(&list, complete(s.one));
    const machine m = open_machine(&s);
    for (int i = optind; i < argc; i++)
        if (!add_suite(&list, argv[i], m.gpu, s.seed))
            fail("there is no suite \"%s\"; --help lists them", argv[i]);
    if (list.count == 0)
        add_suite(&list, "quick", m.gpu, s.seed);

    FILE *table = s.json ? stderr : stdout;
    result *results = calloc((size_t)list.count + 1, sizeof *results);
    if (!results)
        fail("out of memory");
    print_table_header(table, &m);
    for (int i = 0; i < list.count; i++) {
        results[i] = measure(&m, &list.items[i], i, list.count);
        print_table_row(table, &m, &list.items[i], &results[i]);
    }
    print_summary(table, &list, results);
    if (s.json)
        print_json(stdout, &m, &list, results);
    free(results);
    free(list.items);
    softdot_destroy(m.ctx);
    if (fflush(stdout) != 0 || ferror(stdout))
        fail("cannot write to standard output");
    return EXIT_SUCCESS;
}
