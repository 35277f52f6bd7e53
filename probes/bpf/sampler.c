/* Clock samples. This runs in an interrupt, so nothing preempts it. */

int on_sample(void *ctx)
{
    u32 pid = visible_pid(bpf_get_current_task());
    u32 *followed_as = followed.lookup(&pid);
    u32 number = followed_as ? *followed_as : 0;
    struct process *process = processes.lookup(&number);
    if (!process)
        return 0;
    struct thread *thread = thread_with_key(bpf_get_current_pid_tgid() | SAMPLER_KEY, number);
    if (!thread) {
        count(COUNT_SAMPLES);
        return 0;
    }
    /* The interrupt may have come during a system call. These are the registers in user space either way. */
    struct pt_regs *regs = (struct pt_regs *)thread->page.words;
    read_kernel(regs, sizeof(*regs), (void *)bpf_task_pt_regs(bpf_get_current_task_btf()));
    struct event event = {.kind = EVENT_SAMPLE, .process = number, .tid = thread->tid};
    event.key = capture_stack(process, thread, regs, true);
    if (!event.key)
        count(COUNT_STACKS);
    event.time = bpf_ktime_get_ns();
    if (!send_event(&event))
        count(COUNT_SAMPLES);
    return 0;
}
