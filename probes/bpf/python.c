/* The Python stack of the current thread, and copies of the code objects in it. */

#define MAX_PYTHON_THREADS 1024
#define OBJECT_TYPE 8
#define OBJECT_SIZE 16
#define BYTES_HEADER 32

/* The code objects that the collector has a copy of. */
BPF_F_TABLE("hash", struct code_key, u8, codes, 1048576, BPF_F_NO_PREALLOC);

INLINE u64 innermost_frame_of(struct python *python, struct thread *thread, u64 state)
{
    if (user_word(state + python->thread_id) != thread->pthread)
        return 0;
    u64 frame = user_word(state + python->thread_frame);
    return python->has_cframe && frame ? user_word(frame + python->cframe_frame) : frame;
}

/* Ops release the GIL, so the state is found by its thread. Threads drop states and make new ones. */
INLINE u64 innermost_frame(struct python *python, struct thread *thread)
{
    u64 frame = thread->python_state ? innermost_frame_of(python, thread, thread->python_state) : 0;
    if (frame)
        return frame;
    u64 state = user_word(python->threads_head);
    LOOP (int i = 0; state && i < MAX_PYTHON_THREADS; i++) {
        if ((frame = innermost_frame_of(python, thread, state))) {
            thread->python_state = state;
            return frame;
        }
        state = user_word(state + python->thread_next);
    }
    thread->python_state = 0;
    thread->stack.cut = state != 0;
    return 0;
}

INLINE u64 frame_field(struct thread *thread, u32 offset)
{
    return thread->frame_words[offset / 8 & 15];
}

/* Fills thread->frames, and returns `hash` with them mixed in. */
INLINE u64 walk_python(struct python *python, struct thread *thread, u64 hash)
{
    thread->stack.python_frames = 0;
    u64 frame = python->threads_head ? innermost_frame(python, thread) : 0;
    u64 size = python->frame_size;
    if (size > sizeof(thread->frame_words))
        return hash;
    LOOP (u32 i = 0; frame && i < MAX_PYTHON_FRAMES; i++) {
        if (read_user(thread->frame_words, size, (void *)frame))
            break;
        /* Python 3.14 keeps tags in the low bits of a reference. */
        u64 code = frame_field(thread, python->frame_code) & ~7ULL;
        u64 marker = frame_field(thread, python->frame_marker) >> python->frame_marker % 8 * 8;
        u64 position = (frame_field(thread, python->frame_position) & python->position_mask) |
                       (marker & python->marker_mask) << POSITION_BITS;
        thread->frames[i].code = code;
        thread->frames[i].position = position;
        thread->stack.python_frames = i + 1;
        hash = mix(mix(hash, code), position);
        frame = frame_field(thread, python->frame_previous);
    }
    if (frame)
        thread->stack.cut = 1;
    return hash;
}

/* The object may end near an unmapped page, so a failed copy is tried again up to the page's end. */
INLINE void copy_object(struct copy *copy, void *bytes, u64 capacity, u64 address, u64 size)
{
    copy->address = address;
    copy->size = size;
    OPAQUE(size);
    if (size <= capacity && !read_user(bytes, size, (void *)address))
        return;
    size = PAGE_SIZE - address % PAGE_SIZE;
    copy->size = size;
    OPAQUE(size);
    if (size > capacity || read_user(bytes, size, (void *)address))
        copy->size = 0;
}

INLINE bool send_code(struct python *python, struct code_key *key, u64 table, u64 size, const u64 capacity)
{
    struct code_record *record = details.ringbuf_reserve(sizeof(*record) + capacity);
    if (!record)
        return false;
    record->kind = DETAIL_CODE;
    record->process = key->process;
    copy_object(&record->object, record->object_bytes, sizeof(record->object_bytes), key->address,
                sizeof(record->object_bytes));
    copy_object(&record->name, record->name_bytes, sizeof(record->name_bytes),
                user_word(key->address + python->code_name), sizeof(record->name_bytes));
    copy_object(&record->filename, record->filename_bytes, sizeof(record->filename_bytes),
                user_word(key->address + python->code_filename), sizeof(record->filename_bytes));
    copy_object(&record->linetable, record + 1, capacity, table, size < capacity ? size : capacity);
    details.ringbuf_submit(record, BPF_RB_NO_WAKEUP);
    return true;
}

/* The copy is made now, because the code or the whole process may be gone before the collector looks. */
INLINE bool announce_code(struct python *python, u32 process, u64 code)
{
    struct code_key key = {.address = code, .process = process};
    if (codes.lookup(&key))
        return true;
    /* A type of 0 is a page that is not resident, which the collector can still read. */
    u64 type = user_word(code + OBJECT_TYPE);
    if (type && type != python->code_type)
        return true;
    u64 table = user_word(code + python->code_linetable);
    u64 size = BYTES_HEADER + user_word(table + OBJECT_SIZE);
    u8 yes = 1;
    bool sent = size <= 1024    ? send_code(python, &key, table, size, 1024)
                : size <= 12288 ? send_code(python, &key, table, size, 12288)
                                : send_code(python, &key, table, size, 122880);
    if (!sent)
        return false;
    codes.update(&key, &yes);
    return codes.lookup(&key) != NULL;
}

INLINE bool announce_codes(struct python *python, struct thread *thread)
{
    LOOP (u32 i = 0; i < MAX_PYTHON_FRAMES && i < REREAD(thread->stack.python_frames); i++)
        if (!announce_code(python, thread->process, thread->frames[i].code))
            return false;
    return true;
}

/* Stacks are known by their addresses, so none stays known once one of their code objects has died. */
int on_code_free(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct code_key key = {.address = ARGUMENT_1(ctx), .process = hit.process};
    struct process *process = processes.lookup(&hit.process);
    if (process && codes.delete(&key) == 0)
        __sync_fetch_and_add(&process->epoch, 1);
    return stay_on_the_thread_stack(ctx);
}
