/* The table and the JSON. docs/performance.md describes both. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"

#define JSON_FORMAT 1

const char *const operation_names[] = {"softmax",  "backward",   "dot",
                                       "quantize", "dequantize", "loss"};

static const char *const option_names[] = {"",          "causal",      "mask", "bias",
                                           "window",    "softcap",     "sink", "line_scale",
                                           "logsumexp", "reproducible"};

static bool is_softmax(const workload *w) {
    return w->op == SOFTMAX || w->op == BACKWARD;
}

static void join_shape(const workload *w, const char *separator, char *text, size_t size) {
    size_t used = 0;
    for (int d = 0; d < w->rank; d++)
        used += (size_t)snprintf(text + used, size - used, "%s%" PRId64, d ? separator : "",
                                 w->shape[d]);
}

void describe_workload(const workload *w, char *text, size_t size) {
    char shape[SOFTDOT_MAX_RANK * 22], axis[24] = "";
    join_shape(w, "x", shape, sizeof shape);
    if (is_softmax(w) && w->axis != w->rank - 1)
        snprintf(axis, sizeof axis, " axis %d", w->axis);
    if (w->batch > 1)
        snprintf(axis, sizeof axis, " batch %d", w->batch);
    const bool dot = w->op == SCALED_DOT, converts = w->out != (dot ? SOFTDOT_F32 : w->in);
    snprintf(text, size, "%s%s %s%s%s%s%s %s%s%s%s%s%s",
             w->log    ? "log-"
             : w->fast ? "fast "
                       : "",
             operation_names[w->op], sd_dtype_name(w->in), dot ? "*" : "",
             dot ? sd_dtype_name(w->b) : "", converts ? ">" : "",
             converts ? sd_dtype_name(w->out) : "", shape, axis,
             w->b_transposed ? " B[K,N]"
             : w->b_swizzled ? " swizzled"
                             : "",
             w->shift[0] || w->shift[1] || (w->shift[2] && w->op == BACKWARD) ? " shifted" : "",
             w->option ? " " : "", option_names[w->option]);
}

void print_table_header(FILE *to, const machine *m) {
    fprintf(to, "softdot %s on %s\n\n%-46s %-7s %-28s %11s %14s  %s\n", softdot_version(),
            softdot_describe(m->ctx), "problem", "backend", "kernel", "time (us)", "speed",
            "ratio to ceiling");
}

static double ratio_of(const result *r) {
    return r->ceiling_seconds / r->seconds;
}

void print_table_row(FILE *to, const machine *m, const workload *w, const result *r) {
    char text[256];
    describe_workload(w, text, sizeof text);
    fprintf(to, "%-46s %-7s %-28s %11.2f ", text, m->backend, r->kernel, r->seconds * 1e6);
    if (r->flops > 0)
        fprintf(to, "%#6.4g TFLOP/s", r->flops / r->seconds * 1e-12);
    else
        fprintf(to, "%#6.4g GB/s   ", r->bytes / r->seconds * 1e-9);
    fprintf(to, "  %.3f of %s\n", ratio_of(r), r->ceiling);
    fflush(to);
}

void print_summary(FILE *to, const workloads *list, const result *results) {
    for (int first = 0, end = 0; first < list->count; first = end) {
        while (end < list->count && list->items[end].suite == list->items[first].suite)
            end++;
        double worst = INFINITY, median = 0, logs = 0;
        for (int i = first; i < end; i++) {
            int below = 0;
            for (int j = first; j < end; j++)
                below += ratio_of(&results[j]) < ratio_of(&results[i]);
            if (2 * below < end - first)
                median = fmax(median, ratio_of(&results[i]));
            worst = fmin(worst, ratio_of(&results[i]));
            logs += log(ratio_of(&results[i]));
        }
        if (end - first > 1)
            fprintf(to, "%s%s: worst %.3f, median %.3f, geometric mean %.3f\n", first ? "" : "\n",
                    list->items[first].suite, worst, median, exp(logs / (end - first)));
    }
}

static void print_string(FILE *to, const char *text) {
    fputc('"', to);
    for (; *text; text++)
        fprintf(to, *text == '"' || *text == '\\' || (unsigned char)*text < ' ' ? "\\u%04x" : "%c",
                *text);
    fputc('"', to);
}

static void print_json_workload(FILE *to, const workload *w) {
    char shape[SOFTDOT_MAX_RANK * 22];
    join_shape(w, ", ", shape, sizeof shape);
    fprintf(to,
            "\"suite\": \"%s\", \"op\": \"%s\", \"shape\": [%s], \"dtype\": \"%s\", \"out_dtype\": "
            "\"%s\"",
            w->suite, operation_names[w->op], shape, sd_dtype_name(w->in), sd_dtype_name(w->out));
    if (is_softmax(w))
        fprintf(to, ", \"axis\": %d, \"log\": %s, \"shift\": [%d, %d, %d]", w->axis,
                w->log ? "true" : "false", w->shift[0], w->shift[1], w->shift[2]);
    if (w->option)
        fprintf(to, ", \"extra\": \"%s\"", option_names[w->option]);
    if (w->op == SCALED_DOT)
        fprintf(to, ", \"b_dtype\": \"%s\", \"b_transposed\": %s, \"batch\": %d, \"fast\": %s",
                sd_dtype_name(w->b), w->b_transposed ? "true" : "false", w->batch ? w->batch : 1,
                w->fast ? "true" : "false");
    if (w->b_swizzled)
        fprintf(to, ", \"b_swizzled\": true");
}

void print_json(FILE *to, const machine *m, const workloads *list, const result *results) {
    fprintf(to,
            "{\"format\": %d, \"version\": \"%s\", \"backend\": \"%s\", \"level\": \"%s\", "
            "\"device\": ",
            JSON_FORMAT, softdot_version(), m->backend, m->level);
    print_string(to, softdot_describe(m->ctx));
    fprintf(to, ",\n \"results\": [");
    for (int i = 0; i < list->count; i++) {
        const result *r = &results[i];
        fprintf(to, "%s\n  {", i ? "," : "");
        print_json_workload(to, &list->items[i]);
        fprintf(to,
                ", \"bytes\": %.0f, \"flops\": %.0f, \"kernel\": \"%s\", \"workspace_bytes\": %zu, "
                "\"seconds\": %.6g, "
                "\"ceiling\": \"%s\", \"ceiling_seconds\": %.6g}",
                r->bytes, r->flops, r->kernel, r->workspace_bytes, r->seconds, r->ceiling,
                r->ceiling_seconds);
    }
    fprintf(to, "\n]}\n");
}
