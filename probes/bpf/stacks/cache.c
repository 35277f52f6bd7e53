/*
 * A stack that has been unwound before need not be again: it is the same if the same return addresses lie
 * in the same places. Reading those has no chain of dependent loads, as the walk has.
 *
 * An entry holds its stack's key hidden under a hash of those words. If any differs, or another thread is
 * writing the entry, what comes out is a key that was never announced.
 */

#define REMEMBERED_STACKS 4096

AS_BYTES(remembered);
BPF_ARRAY(remembered_stacks, struct remembered_bytes, REMEMBERED_STACKS);

INLINE struct remembered *remembered_entry(struct thread *thread)
{
    u32 index = (thread->walk_start >> 32) % REMEMBERED_STACKS;
    return (void *)remembered_stacks.lookup(&index);
}

/* Just after begin_native. 0 if the stack must be unwound. */
INLINE u64 recall_stack(struct thread *thread)
{
    struct remembered *entry = remembered_entry(thread);
    if (!entry)
        return 0;
    u64 hash = thread->walk_start, sp = thread->next_sp;
    LOOP (int i = 0; i < REMEMBERED_FRAMES; i++) {
        u64 slot = entry->slots[i];
        if (!slot)
            break;
        hash = mix(hash, stack_word(thread, sp + (slot - 1) * 8));
    }
    u64 key = entry->hidden_key ^ hash;
    return announced.lookup(&key) ? key : 0;
}

/* After a walk that reached the thread's start. */
INLINE void remember_stack(struct thread *thread)
{
    struct remembered *entry = remembered_entry(thread);
    u64 count = REREAD(thread->walk_slots);
    if (!entry || count >= REMEMBERED_FRAMES || last_stack_pointer(thread) - thread->native_frames[0].sp >= 0xffff * 8)
        return;
    thread->walked.slots[count] = 0;
    thread->walked.hidden_key ^= thread->stack.key;
    read_kernel(entry, sizeof(*entry), &thread->walked);
}

/*
 * A thread may block thousands of times a second, so there the Python frames and two registers stand for the whole
 * stack. No probe tells when code is freed, so that holds for about a second.
 */
struct blocked_stack {
    u64 key, hidden_place;
};
BPF_ARRAY(blocked_stacks, struct blocked_stack, REMEMBERED_STACKS);

INLINE struct blocked_stack *blocked_entry(struct thread *thread)
{
    u32 index = (thread->blocking_place >> 32) % REMEMBERED_STACKS;
    return blocked_stacks.lookup(&index);
}

/* Just after begin_native. 0 if the stack must be unwound. */
INLINE u64 recall_blocked_stack(struct thread *thread)
{
    if (!thread->blocking_place)
        return 0;
    thread->blocking_place = mix(thread->walk_start, bpf_ktime_get_ns() >> 30) | 1;
    struct blocked_stack *entry = blocked_entry(thread);
    u64 key = entry ? REREAD(entry->key) : 0;
    return entry && (entry->hidden_place ^ key) == thread->blocking_place ? key : 0;
}

INLINE void remember_blocked_stack(struct thread *thread, u64 key)
{
    struct blocked_stack *entry = thread->blocking_place ? blocked_entry(thread) : NULL;
    if (entry) {
        entry->key = key;
        entry->hidden_place = thread->blocking_place ^ key;
    }
}
