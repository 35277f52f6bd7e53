/* Forks, execs and exits of followed processes. Any other process leaves at the first lookup. */

/* From PID to the key in `processes`, which is 0 until the process has probes. */
BPF_HASH(followed, u32, u32, 32768);

INLINE u32 visible_pid(u64 task)
{
    return visible_id(kernel_value(task + TASK_GROUP_LEADER, 8));
}

/* Returns the key in `processes`, or 0 if the process is not traced. Uprobe programs have it in their cookie. */
INLINE u32 current_process(void)
{
    u32 pid = visible_pid(bpf_get_current_task());
    u32 *number = followed.lookup(&pid);
    return number ? *number : 0;
}

INLINE void send_lifecycle(u32 kind, u32 pid, u32 value, bool oom_killed)
{
    struct lifecycle_record record = {kind, pid, bpf_ktime_get_ns(), value, oom_killed};
    details.ringbuf_output(&record, sizeof(record), BPF_RB_FORCE_WAKEUP);
}

int on_fork(struct bpf_raw_tracepoint_args *ctx)
{
    u64 parent = ctx->args[0], child = ctx->args[1];
    u32 pid = visible_pid(parent), no_probes = 0;
    if (!followed.lookup(&pid))
        return 0;
    u32 child_pid = visible_pid(child);
    if (child_pid == pid)
        return 0;
    followed.update(&child_pid, &no_probes);
    bool borrows_memory = kernel_value(parent + TASK_MM, 8) == kernel_value(child + TASK_MM, 8);
    send_lifecycle(borrows_memory ? DETAIL_VFORK : DETAIL_FORK, pid, child_pid, false);
    return 0;
}

int on_exec(struct bpf_raw_tracepoint_args *ctx)
{
    u64 earlier_tid = (u32)ctx->args[1];
    u32 pid = visible_pid(bpf_get_current_task());
    u32 *process = followed.lookup(&pid);
    if (!process)
        return 0;
    /* The links outlive the exec, but the addresses in the settings are now stale, so silence the probes. */
    processes.delete(process);
    /* A thread that execs takes over the leader's TID, and its state is still under the one that it had before. */
    forget_thread(bpf_get_current_pid_tgid() >> 32 << 32 | earlier_tid);
    send_lifecycle(DETAIL_EXEC, pid, 0, false);
    return 0;
}

int on_exit(struct bpf_raw_tracepoint_args *ctx)
{
    forget_thread(bpf_get_current_pid_tgid());
    u64 task = bpf_get_current_task();
    u32 pid = visible_pid(task);
    if (!followed.lookup(&pid))
        return 0;
    u64 group = kernel_value(task + TASK_SIGNAL, 8);
    /* Wait for the last thread. If several see that none is left, only the one that deletes the entry reports it. */
    if (kernel_value(group + SIGNAL_LIVE, 4) != 0 || followed.delete(&pid) != 0)
        return 0;
    /* Linux 5.15 sets the group's code only in a process that has several threads. */
    u32 status = kernel_value(group + SIGNAL_EXIT_CODE, 4) ?: kernel_value(task + TASK_EXIT_CODE, 4);
    send_lifecycle(DETAIL_EXIT, pid, status, kernel_value(group + SIGNAL_OOM_MM, 8) != 0);
    return 0;
}
