/* out_of_memory.h: what the command does when memory runs out. The library never exits, and returns
 * KL_ENOMEM.
 */
#ifndef KL_CLI_OUT_OF_MEMORY_H
#define KL_CLI_OUT_OF_MEMORY_H

/* Reports that memory ran out, names the limit, and exits. Any thread may call it, even before the
 * constructors have run. */
_Noreturn void kl_cli_exit_for_memory(void);

#endif
