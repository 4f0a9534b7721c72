/* The contexts that serve Python's calls. Each is made on first use, and kept. */
#ifndef SOFTDOT_PYTHON_CONTEXTS_H
#define SOFTDOT_PYTHON_CONTEXTS_H

#include "request.h"

/* `device` and `threads` are as in a request. */
softdot_status context_for(int device, int threads, const softdot_context **ctx);

#endif
