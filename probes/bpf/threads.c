/* State and scratch space per thread. Per-CPU scratch would be overwritten under preemption. */

struct open_op {
    u64 sp, chain, start, children_time, op;
};

struct thread {
    u32 process, tid;
    u64 pthread, python_state;
    u64 op_depth, too_deep_sp;
    struct open_op ops[MAX_OP_DEPTH];
    struct chain_record chain;
    u64 frame_words[16];
    struct stack_record stack;
    struct python_frame frames[MAX_PYTHON_FRAMES];
};

BPF_F_TABLE("hash", u64, struct thread, threads, 65536, BPF_F_NO_PREALLOC);
BPF_ARRAY(blank_thread, struct thread, 1);

/* A task's number in the tracer's PID namespace, or 0 if it is outside that namespace. */
INLINE u32 visible_id(u64 task)
{
    u64 pid = kernel_value(task + TASK_THREAD_PID, 8);
    u32 levels = kernel_value(pid + PID_LEVEL, 4);
    LOOP (u32 level = 0; level < 8 && level <= levels; level++) {
        u64 upid = pid + PID_NUMBERS + level * UPID_SIZE;
        if (kernel_value(kernel_value(upid + UPID_NS, 8) + NAMESPACE_INODE, 4) == OUR_PID_NAMESPACE)
            return kernel_value(upid + UPID_NR, 4);
    }
    return 0;
}

INLINE struct thread *current_thread(u32 process)
{
    u64 key = bpf_get_current_pid_tgid();
    struct thread *thread = threads.lookup(&key);
    if (thread && thread->process == process)
        return thread;

    int zero = 0;
    struct thread *blank = blank_thread.lookup(&zero);
    if (!blank || threads.update(&key, blank) || !(thread = threads.lookup(&key)))
        return NULL;
    u64 task = bpf_get_current_task();
    thread->process = process;
    thread->tid = visible_id(task);
    thread->pthread = kernel_value(task + TASK_THREAD_POINTER, 8);

    struct thread_record record = {.kind = DETAIL_THREAD, .process = process, .tid = thread->tid};
    bpf_get_current_comm(record.name, sizeof(record.name));
    details.ringbuf_output(&record, sizeof(record), BPF_RB_NO_WAKEUP);
    return thread;
}

INLINE void forget_thread(u64 key)
{
    if (threads.lookup(&key))
        threads.delete(&key);
}

INLINE u64 current_chain(struct thread *thread)
{
    u64 top = thread->op_depth - 1;
    return top < MAX_OP_DEPTH ? thread->ops[top].chain : NO_CHAIN;
}
