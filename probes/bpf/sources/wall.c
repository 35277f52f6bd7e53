/*
 * Wall-clock time. The two perf events are each thread's own, so a process that is not traced pays nothing for them.
 * There is no event when a thread wakes. The scheduler's totals, which every event carries, tell when that was.
 */

#define TASK_IS_EXITING 4 /* PF_EXITING */

INLINE struct event wall_event(u64 task, u8 kind)
{
    struct event event = {.kind = kind};
    event.wall_cpu_ns = kernel_value(task + TASK_CPU_TIME, 8);
    event.wall_queued_ns = TASK_QUEUED_TIME ? kernel_value(task + TASK_QUEUED_TIME, 8) : 0;
    return event;
}

INLINE void send_without_stack(struct event *event, u32 process, u32 tid)
{
    event->process = process;
    event->tid = tid;
    event->time = bpf_ktime_get_ns();
    if (!send_event(event))
        count(COUNT_WAITS);
}

/* Like current_process, but returns 0 for a thread that is exiting, whose last event has been sent. */
INLINE u32 working_process(u64 task)
{
    return kernel_value(task + TASK_FLAGS, 4) & TASK_IS_EXITING ? 0 : current_process();
}

int on_wall_clock(void *ctx)
{
    u64 task = bpf_get_current_task();
    u32 number = working_process(task);
    struct event event = wall_event(task, EVENT_WALL_CLOCK);
    event.wall_holding = what_is_held(number);
    send_sample(ctx, number, &event, COUNT_WAITS, false);
    return 0;
}

/* This runs as the thread leaves its core. */
int on_switch(void *ctx)
{
    u64 task = bpf_get_current_task();
    u32 number = working_process(task);
    if (!processes.lookup(&number))
        return 0;
    struct event event = wall_event(task, EVENT_WALL_PREEMPTED);
    /* A thread that leaves in the state TASK_RUNNING, which is 0, was preempted. */
    if (!kernel_value(task + TASK_STATE, 4)) {
        send_without_stack(&event, number, visible_id(task));
        return 0;
    }
    u64 registers = (u64)bpf_task_pt_regs(bpf_get_current_task_btf());
    event.kind = EVENT_WALL_BLOCKED;
    event.wall_call = SYSCALL_NUMBER(registers);
    event.wall_first = SYSCALL_ARGUMENT_1(registers);
    event.wall_second = SYSCALL_ARGUMENT_2(registers);
    send_sample(ctx, number, &event, COUNT_WAITS, true);
    return 0;
}

int on_thread_exit(struct bpf_raw_tracepoint_args *ctx)
{
    u64 task = bpf_get_current_task();
    u32 number = current_process();
    if (!processes.lookup(&number))
        return 0;
    struct event event = wall_event(task, EVENT_WALL_EXITED);
    send_without_stack(&event, number, visible_id(task));
    return 0;
}
