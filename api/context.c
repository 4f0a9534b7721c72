/* Contexts, their caps, and the list of devices. */
#include "api/context.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "api/check.h"

#define MAX_THREADS 4096

/* A setting's text, or NULL, and what to call it in an error. */
typedef struct setting {
    const char *text, *source;
} setting;

static setting option_or_variable(const char *option, const char *field, const char *variable) {
    if (option)
        return (setting){option, field};
    const char *text = getenv(variable);
    return (setting){text && *text ? text : NULL, variable};
}

/* Whether the text is this name, in any letter case and whatever its hyphens and underscores. */
static bool spells(const char *text, const char *name) {
    for (;; text++, name++) {
        text += strspn(text, "-_"), name += strspn(name, "_");
        if (!*name || strncasecmp(text, name, 1) != 0)
            return !*name && !*text;
    }
}

static softdot_status read_isa(setting s, sd_isa *isa) {
    *isa = SD_ISA_PORTABLE;
    while (*isa < SD_ISA_ANY && !(s.text && spells(s.text, sd_isa_name(*isa))))
        ++*isa;
    if (s.text && *isa == SD_ISA_ANY)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s is \"%.64s\", but must be portable, avx2, avx512, avx512_vnni, "
                       "avx512_bf16, amx, neon or neon_dot",
                       s.source, s.text);
    return SOFTDOT_OK;
}

static softdot_status read_arch(setting s, int *arch) {
    *arch = s.text && spells(s.text, "sm80") ? 80 : 90;
    if (s.text && *arch == 90 && !spells(s.text, "sm90"))
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is \"%.64s\", but must be sm80 or sm90",
                       s.source, s.text);
    return SOFTDOT_OK;
}

static softdot_status read_cublas(bool *allowed) {
    const setting s = option_or_variable(NULL, NULL, "SOFTDOT_CUBLAS");
    *allowed = !s.text || strcmp(s.text, "1") == 0;
    if (!*allowed && strcmp(s.text, "0") != 0)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT, "%s is \"%.64s\", but must be 0 or 1", s.source,
                       s.text);
    return SOFTDOT_OK;
}

static softdot_status read_threads(int64_t option, int *threads) {
    if (option < 0 || option > MAX_THREADS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "options.threads is %" PRId64 ", but must be from 0 (automatic) to %d",
                       option, MAX_THREADS);
    *threads = (int)option;
    const setting s = option_or_variable(NULL, NULL, "SOFTDOT_NUM_THREADS");
    if (option != 0 || !s.text)
        return SOFTDOT_OK;
    char *end;
    const long value = strtol(s.text, &end, 10);
    if (*end != '\0' || value < 0 || value > MAX_THREADS)
        return sd_fail(SOFTDOT_ERROR_ARGUMENT,
                       "%s is \"%.64s\", but must be a number from 0 (automatic) to %d", s.source,
                       s.text, MAX_THREADS);
    *threads = (int)value;
    return SOFTDOT_OK;
}

static softdot_status read_caps(const softdot_context_options *given, sd_caps *caps) {
    softdot_context_options o = SOFTDOT_CONTEXT_OPTIONS_INIT;
    SD_TRY(sd_read_struct(given, &o, SD_SIZE_THROUGH(softdot_context_options, threads), "options",
                          "SOFTDOT_CONTEXT_OPTIONS_INIT"));
    SD_TRY(read_isa(option_or_variable(o.max_isa, "options.max_isa", "SOFTDOT_MAX_ISA"),
                    &caps->max_isa));
    SD_TRY(read_arch(option_or_variable(o.max_arch, "options.max_arch", "SOFTDOT_MAX_ARCH"),
                     &caps->max_arch));
    SD_TRY(read_cublas(&caps->cublas));
    return read_threads(o.threads, &caps->threads);
}

softdot_status softdot_create(const char *backend, const softdot_context_options *options,
                              softdot_context **ctx) {
    sd_enter(__func__);
    SD_TRY(sd_check_pointer(ctx, "ctx"));
    *ctx = NULL;
    sd_caps caps;
    SD_TRY(read_caps(options, &caps));

    const bool named = backend && strcmp(backend, "auto") != 0;
    const setting name = option_or_variable(named ? backend : NULL, "backend", "SOFTDOT_BACKEND");
    softdot_context *made = malloc(sizeof *made);
    if (!made)
        return sd_fail(SOFTDOT_ERROR_OUT_OF_MEMORY, "no memory for a context");
    const softdot_status status =
        sd_select_devices(name.text ? name.text : "auto", name.source, &caps, &made->devices);
    if (status != SOFTDOT_OK) {
        free(made);
        return status;
    }
    const char *verbose = getenv("SOFTDOT_VERBOSE");
    made->verbose = verbose && *verbose && strcmp(verbose, "0") != 0;
    *ctx = made;
    return SOFTDOT_OK;
}

void softdot_destroy(softdot_context *ctx) {
    if (ctx)
        sd_deselect(&ctx->devices);
    free(ctx);
}

const char *softdot_describe(const softdot_context *ctx) {
    return ctx ? sd_described(ctx->devices.home)->description : "";
}

int softdot_thread_count(const softdot_context *ctx) {
    return ctx ? ctx->devices.device[0]->threads : 0;
}

int softdot_device_count(void) {
    int count = 0;
    sd_place place;
    while (sd_place_at(count, &place))
        count++;
    return count;
}

const char *softdot_device_name(int index) {
    sd_place place;
    return sd_place_at(index, &place) ? sd_place_name(place) : NULL;
}

#define DOTTED_TEXT(a, b, c) #a "." #b "." #c
#define DOTTED(a, b, c) DOTTED_TEXT(a, b, c)

const char *softdot_version(void) {
    return DOTTED(SOFTDOT_VERSION_MAJOR, SOFTDOT_VERSION_MINOR, SOFTDOT_VERSION_PATCH);
}
