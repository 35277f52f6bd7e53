/* TensorImpls as they are made and destroyed, and the storages that they view then. */

/*
 * After its vtable, a reference-counted object has a strong and a weak count. Newer releases pack them into one word.
 * Older ones give each a word, so that the object's third word is a small count and not its first field.
 */
INLINE bool has_wide_counts(u64 third_word)
{
    return third_word - 1 < 0xffff;
}

INLINE u64 first_field(u64 object)
{
    u64 words[2];
    read_user(words, sizeof(words), (void *)(object + 16));
    return has_wide_counts(words[0]) ? words[1] : words[0];
}

/* The first field of a tensor is its storage, and the first of a storage is its data. */
INLINE u64 data_of_storage(u64 storage)
{
    return storage ? first_field(storage) : 0;
}

INLINE void begin_tensor_event(struct thread *thread, u8 kind, u64 tensor, u64 data)
{
    int counter = COUNT_TENSORS;
    u64 *losses = counters.lookup(&counter);
    struct event event = {
        .kind = kind,
        .tensor_address = tensor,
        .tensor_data = data,
        .tensor_scope = current_scope(thread),
        .process = thread->process,
        .tid = thread->tid,
        /* If a destruction and the next creation are both lost, this keeps the two tensors apart. */
        .tensor_generation = losses ? *losses : 0,
    };
    thread->event = event;
}

/* If the event has no time, the collector puts it just after the event ahead of it in the ring. */
INLINE void send_tensor_event(struct thread *thread)
{
    if (!send_event(&thread->event))
        count(COUNT_TENSORS);
}

INLINE void handle_tensor(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    u64 tensor = ARGUMENT_1(ctx), second = ARGUMENT_2(ctx), third = ARGUMENT_3(ctx);
    OPAQUE(second);
    OPAQUE(third);
    struct process *process = processes.lookup(&hit.process);
    if (!process || !process->sizes_word)
        return;
    struct thread *thread = current_thread(hit.process);
    if (!thread)
        return count(COUNT_TENSORS);
    if (hit.hook == HOOK_TENSOR_DESTROY) {
        begin_tensor_event(thread, EVENT_TENSOR_DESTROY, tensor, data_of_storage(first_field(tensor)));
        thread->event.time = bpf_ktime_get_ns();
        return send_tensor_event(thread);
    }
    /* The cookie tells which of the constructor's arguments is a storage. */
    u64 storage = hit.argument ? user_word(hit.argument == 2 ? second : third) : 0;
    begin_tensor_event(thread, EVENT_TENSOR_CREATE, tensor, data_of_storage(storage));
    /* The ops come from their own probes, so native frames are needed only if there are no Python ones. */
    capture_stack(ctx, process, thread, ctx, COUNT_TENSORS, !process->python.threads_head, UPROBE);
}

int on_tensor(struct pt_regs *ctx)
{
    handle_tensor(ctx);
    return 0;
}
