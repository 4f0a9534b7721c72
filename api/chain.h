/* A call that is a chain of other problems, which pass their results on through scratch memory.
 *
 * The function that lists the steps runs twice. The first time the steps are only planned, which
 * tells how much scratch the chain needs, and nothing is written. The second time they run. */
#ifndef SOFTDOT_API_CHAIN_H
#define SOFTDOT_API_CHAIN_H

#include "api/dispatch.h"

typedef struct sd_chain sd_chain;
typedef softdot_status sd_chain_steps(sd_chain *chain, const void *argument);

/* As sd_dispatch. The call's plan names the kernel of the last step that is not glue. */
softdot_status sd_dispatch_chain(const sd_call *call, sd_chain_steps *steps, const void *argument);

/* It tells the sizes that suit one buffer, and all of them. */
const sd_device *sd_chain_device(const sd_chain *chain);
bool sd_chain_is_on_host(const sd_chain *chain);

/* Scratch that only steps may touch. It lasts until the buffers since an earlier mark are freed;
 * the first mark is 0. */
char *sd_chain_buffer(sd_chain *chain, int64_t bytes);
int64_t sd_chain_mark(const sd_chain *chain);
void sd_chain_free_buffers(sd_chain *chain, int64_t mark);

/* Gives a buffer back if the steps so far have written it and the host can read it, and else NULL.
 * Steps that depend on it must have been planned, while sd_chain_will_peek. */
const void *sd_chain_peek(const sd_chain *chain, const void *buffer);
bool sd_chain_will_peek(const sd_chain *chain);

/* For a problem that a backend may decline. */
softdot_status sd_chain_ask(sd_chain *chain, const sd_problem *problem, bool *accepted);

/* The two kinds of step. */
softdot_status sd_chain_run(sd_chain *chain, const sd_problem *problem);
softdot_status sd_chain_set_byte(sd_chain *chain, char *to, uint8_t value);

#endif
