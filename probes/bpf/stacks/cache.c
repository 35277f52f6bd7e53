/*
 * Stacks are cached. If the same return addresses are at the same stack offsets, unwinding is skipped. The check is
 * faster than the walk, in which each load depends on the one before.
 *
 * An entry stores its stack's key XORed with a hash of those return addresses, and so needs no lock. If an address
 * differs, or another thread is writing the entry, the XOR gives a key that was never announced, which is a miss.
 */

#define REMEMBERED_STACKS 4096

AS_BYTES(remembered);
BPF_ARRAY(remembered_stacks, struct remembered_bytes, REMEMBERED_STACKS);

INLINE struct remembered *remembered_entry(struct thread *thread)
{
    u32 index = (thread->walk_start >> 32) % REMEMBERED_STACKS;
    return (void *)remembered_stacks.lookup(&index);
}

/* Returns the stack's key, or 0 if it must be unwound. Call it right after begin_native. */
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

/* Caches a stack that was unwound to its outermost frame, unless it is too deep or its offsets overflow 16 bits. */
INLINE void remember_stack(struct thread *thread)
{
    struct remembered *entry = remembered_entry(thread);
    u64 used = REREAD(thread->walk_slots);
    if (!entry || used >= REMEMBERED_FRAMES || last_stack_pointer(thread) - thread->native_frames[0].sp >= 0xffff * 8)
        return;
    thread->walked.slots[used] = 0;
    thread->walked.hidden_key ^= thread->stack.key;
    read_kernel(entry, sizeof(*entry), &thread->walked);
}

/*
 * A thread may block thousands of times a second, so a blocking thread's stack is cached by its Python frames and
 * its registers alone. There may be no probe to tell when code is freed, so an entry expires after about a second.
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

/* Like recall_stack, for samples. `blocking_place` comes in as a flag, and leaves as the key of the cache entry. */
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
