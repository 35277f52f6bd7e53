/* State and scratch space per thread. Per-CPU scratch would be overwritten under preemption. */

#define BUFFER_BYTES 12288
#define TEXT_PT_AUTOG 0x676f7475615f7470ULL /* "pt_autog", as autograd names the threads of devices. */

/* An op that has begun and not ended. `is_node` marks an autograd node, and `accumulates` an AccumulateGrad. */
struct open_op {
    u64 sp, chain, start, children_time, signature;
    u16 op, is_node, accumulates;
};

#define ARGUMENT_WORDS 32
#define REMEMBERED_FRAMES 128

/*
 * An entry of the cache in stacks/cache.c. `slots` has the places of a stack's return addresses, in words above its
 * stack pointer. They count from 1, as 0 ends the list.
 */
struct remembered {
    u64 hidden_key;
    u16 slots[REMEMBERED_FRAMES];
};

/* The position among an op's inputs, which is kept across tail calls. See sources/inputs.c. */
struct input_cursor {
    u64 words[ARGUMENT_WORDS];
    u64 entry, argument, item, left;
    u8 stride, tagged, indirect, in_list, stages;
};

/* The arguments of a call whose result is read where it returns. See sources/cuda.c. */
struct pending_call {
    u64 sp, result_address, size, device;
};

struct thread {
    u32 process, tid;
    u64 key, pthread, python_state, own_frame, waiting_frame, stack_top;
    u64 wrapped, wrapped_size, wrap_has_deleter; /* See sources/wrapping.c. */
    u64 op_depth, too_deep_sp, differentiable; /* See sources/ops.c. */
    u64 bytes_to_sample;
    /* See sources/cuda.c. */
    struct pending_call driver_call, async_call, pinned_call;
    u64 is_growing_cache, device_free, created_bytes, created_device;
    u64 serves_backward; /* Whether this is one of autograd's own threads. */
    struct open_op ops[MAX_OP_DEPTH];
    struct chain_record chain;
    /* What one stage of capture_stack hands to the next. */
    struct event event;
    u64 account; /* MALLOC_ACCOUNT or MAPPINGS_ACCOUNT, or 0 if the walk is charged to the process's budget. */
    u64 loss, wants_native, codes_announced, next_pc, next_sp;
    u64 walk_start, walk_slots;
    u64 blocking_place; /* See recall_blocked_stack. */
    struct remembered walked;
    struct pt_regs registers;
    struct stack_record stack;
    struct python_frame frames[MAX_PYTHON_FRAMES];
    struct native_record native;
    struct native_frame native_frames[MAX_NATIVE_FRAMES];
    /* Each read of user memory costs as much as copying kilobytes, so the walks read in bulk. */
    u64 buffer_start, buffer_size;
    union {
        u64 buffer[BUFFER_BYTES / 8];
        struct page_record page;
        struct {
            struct input_cursor cursor;
            u64 tensor[32];
            struct signature_record signature;
            struct shape shapes[MAX_SHAPES];
        };
    };
};

/* A sample may interrupt a uprobe program on the same thread, so it has state of its own. */
#define SAMPLER_KEY (1ULL << 63)

AS_BYTES(thread);
BPF_F_TABLE("hash", u64, struct thread_bytes, threads, 65536, BPF_F_NO_PREALLOC);
BPF_ARRAY(blank_thread, struct thread_bytes, 1);

/* Returns a task's ID in the tracer's PID namespace, or 0 if it is outside that namespace. */
INLINE u32 visible_id(u64 task)
{
    u64 pid = kernel_value(task + TASK_THREAD_PID, 8);
    u32 levels = kernel_value(pid + PID_LEVEL, 4);
    LOOP (u32 level = 0; level < 8; level++) {
        /* Left to itself, the compiler counts down from this, which older verifiers cannot bound. */
        OPAQUE(levels);
        if (level > levels)
            break;
        u64 upid = pid + PID_NUMBERS + level * UPID_SIZE;
        if (kernel_value(kernel_value(upid + UPID_NS, 8) + NAMESPACE_INODE, 4) == OUR_PID_NAMESPACE)
            return kernel_value(upid + UPID_NR, 4);
    }
    return 0;
}

INLINE struct thread *known_thread(u64 key)
{
    void *thread = threads.lookup(&key);
    return thread;
}

/* Returns a thread's state. On first use it makes that state, and sends the thread's name to the collector. */
INLINE struct thread *thread_with_key(u64 key, u32 process)
{
    struct thread *thread = known_thread(key);
    if (thread && thread->process == process)
        return thread;

    int zero = 0;
    struct thread_bytes *blank = blank_thread.lookup(&zero);
    if (!blank || threads.update(&key, blank) || !(thread = known_thread(key)))
        return NULL;
    u64 task = bpf_get_current_task();
    thread->key = key;
    thread->process = process;
    thread->tid = visible_id(task);
    thread->pthread = kernel_value(task + TASK_THREAD_POINTER, 8);
    thread->stack_top = kernel_value(kernel_value(task + TASK_MM, 8) + MM_START_STACK, 8);

    struct thread_record record = {.kind = DETAIL_THREAD, .process = process, .tid = thread->tid};
    bpf_get_current_comm(record.name, sizeof(record.name));
    thread->serves_backward = *(u64 *)record.name == TEXT_PT_AUTOG;
    details.ringbuf_output(&record, sizeof(record), BPF_RB_NO_WAKEUP);
    return thread;
}

INLINE struct thread *current_thread(u32 process)
{
    return thread_with_key(bpf_get_current_pid_tgid(), process);
}

INLINE void forget_thread(u64 key)
{
    if (threads.lookup(&key))
        threads.delete(&key);
    key |= SAMPLER_KEY;
    if (threads.lookup(&key))
        threads.delete(&key);
}

/* Copies the registers that the thread had in user space, also when it is in a system call. */
INLINE struct pt_regs *user_registers(struct thread *thread)
{
    read_kernel(&thread->registers, sizeof(thread->registers), (void *)bpf_task_pt_regs(bpf_get_current_task_btf()));
    return &thread->registers;
}

/* A stack ends at the thread's pthread descriptor or, in the main thread, at stack_top: whichever is next above sp. */
INLINE u64 stack_end(struct thread *thread, u64 sp)
{
    u64 end = thread->pthread - sp < thread->stack_top - sp ? thread->pthread : thread->stack_top;
    OPAQUE(end);
    return end;
}

/* Returns the key of the thread's chain, which is the list of its open ops. */
INLINE u64 current_chain(struct thread *thread)
{
    u64 top = thread->op_depth - 1;
    return top < MAX_OP_DEPTH ? thread->ops[top].chain : NO_CHAIN;
}

/* Identifies the outermost op by its start time. The low bit tells whether any of its inputs requires a gradient. */
INLINE u64 current_scope(struct thread *thread)
{
    return thread->op_depth ? thread->ops[0].start * 2 + thread->differentiable : 0;
}

/* An autograd node has no inputs of its own to read, so under one the signature is that of the next op in. */
INLINE u64 outermost_signature(struct thread *thread)
{
    u64 outermost = thread->ops[0].is_node & 1;
    return thread->op_depth > outermost ? thread->ops[outermost].signature : 0;
}
