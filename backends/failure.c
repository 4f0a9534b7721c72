#include "backends/failure.h"

#include <stdarg.h>
#include <stdio.h>

static _Thread_local const char *current_function = "softdot";
static _Thread_local char sentence[512];

void sd_enter(const char *function) {
    current_function = function;
}

void sd_explain(const char *format, ...) {
    const int prefix = snprintf(sentence, sizeof sentence, "%s: ", current_function);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence + prefix, sizeof sentence - (size_t)prefix, format, arguments);
    va_end(arguments);
}

const char *softdot_last_error(void) {
    return sentence;
}
