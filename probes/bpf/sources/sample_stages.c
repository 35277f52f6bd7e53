/* What the programs of perf events share. They run in an interrupt or a trap, so nothing preempts them. */

/* Tells whether the current thread holds the GIL and, if so, whether it is running the cyclic collector. */
INLINE u8 what_is_held(u32 number)
{
    struct process *process = processes.lookup(&number);
    if (!process || !process->gil_locked || !(u32)user_word(process->gil_locked))
        return HOLDING_NOTHING;
    u64 holder = user_word(user_word(process->gil_holder) + process->python.thread_id);
    if (!IS_PTHREAD_SELF(holder, kernel_value(bpf_get_current_task() + TASK_THREAD_POINTER, 8)))
        return HOLDING_NOTHING;
    return (u32)user_word(process->gc_collecting) ? HOLDING_COLLECTOR : HOLDING_GIL;
}

/* `is_blocking` tells that the thread is about to sleep, which it will do in the same place again and again. */
INLINE void send_sample(void *ctx, u32 number, struct event *event, int loss, const bool is_blocking)
{
    struct process *process = processes.lookup(&number);
    if (!process)
        return;
    struct thread *thread = thread_with_key(bpf_get_current_pid_tgid() | SAMPLER_KEY, number);
    if (!thread)
        return count(loss);
    thread->event = *event;
    thread->event.process = number;
    thread->event.tid = thread->tid;
    thread->blocking_place = is_blocking;
    capture_stack(ctx, process, thread, user_registers(thread), loss, true, SAMPLE);
}

/*
 * These return 1 because a hit counts toward a perf event's limit, such as a watchpoint's, only if the last program
 * does. That also asks for a perf sample, but the events have no buffer to write one to.
 */
int sample_unwind(void *ctx)
{
    run_stage(ctx, STAGE_UNWIND, SAMPLE);
    return 1;
}

int sample_codes(void *ctx)
{
    run_stage(ctx, STAGE_CODES, SAMPLE);
    return 1;
}
