#ifndef SOFTDOT_API_CONTEXT_H
#define SOFTDOT_API_CONTEXT_H

#include "backends/select.h"

struct softdot_context {
    sd_selection devices;
    bool verbose;
};

#endif
