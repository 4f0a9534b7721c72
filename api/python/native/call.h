/* A call from Python: its arguments become a request, which runs without the GIL. */
#ifndef SOFTDOT_PYTHON_CALL_H
#define SOFTDOT_PYTHON_CALL_H

#include "arrays.h"

typedef struct invocation {
    const binding *binding;
    request r;
    borrowed arrays[MOST_ARGUMENTS];
    int held;
    PyObject *allocate;   /* the caller's function for scratch, or NULL */
    PyObject *scratch;    /* what it returned */
    PyThreadState *state; /* while the GIL is released */
} invocation;

/* Those that return false have set an exception. Once started, a call must be ended. */
bool start_call(invocation *call, PyObject *bound, PyObject *options);
void end_call(invocation *call);

/* Where to borrow an array, and then how to make that one argument `index`. */
borrowed *next_array(invocation *call);
bool use_array(invocation *call, int index);

bool run_call(invocation *call);

/* Returns NULL. */
PyObject *throw_for(softdot_status status, const char *message);

/* The module's run and plan. */
PyObject *run_exported(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *plan_exported(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
