/* The Python stack of the current thread, and copies of the code objects in it. */

#define MAX_PYTHON_THREADS 1024
#define MAX_WAITING_THREADS 128
/* Names are compared eight bytes at a time, as little-endian words. */
#define TEXT_ENGINE_ 0x5f656e69676e655fULL /* "_engine_" */
#define TEXT_RUN_BACK 0x6b6361625f6e7572ULL /* "run_back" */
#define TEXT_BACKWARD 0x647261776b636162ULL /* "backward" */
#define TEXT_GRAD 0x64617267ULL /* "grad" and its terminator, in five bytes. */
#define TEXT_GRAD_INI 0x695f5f2f64617267ULL /* "grad/__i", 16 bytes from the end of "autograd/__init__.py". */
#define TEXT_WRAPPED 0x646570706172775fULL /* "_wrapped" */
#define TEXT_CALL_IM 0x6d695f6c6c61635fULL /* "_call_im" */
#define CODES_PER_STAGE 32
#define PAGE_BYTES 4096
#define MAX_FRAME_BYTES 128
#define NOWHERE (~0ULL)
/* The offsets of ob_type, ob_size and ob_sval. */
#define OBJECT_TYPE 8
#define OBJECT_SIZE 16
#define BYTES_HEADER 32

/* The code objects that the collector has a copy of, and the fingerprint that a sample last saw. */
BPF_F_TABLE("hash", struct code_key, u64, codes, 262144, BPF_F_NO_PREALLOC);

INLINE u64 buffer_word(struct thread *thread, u64 offset)
{
    return thread->buffer[offset / 8 % (2 * PAGE_BYTES / 8)];
}

INLINE u64 frame_of_state(struct python *python, u64 state)
{
    u64 frame = user_word(state + python->thread_frame);
    return python->has_cframe && frame ? user_word(frame + python->cframe_frame) : frame;
}

/* Like frame_of_state, but returns 0 if the PyThreadState is another thread's. */
INLINE u64 frame_of_own_state(struct python *python, struct thread *thread, u64 state)
{
    read_user(thread->buffer, (python->thread_id & 0xf8) + 8, (void *)state);
    if (!IS_PTHREAD_SELF(buffer_word(thread, python->thread_id), thread->pthread))
        return 0;
    u64 frame = buffer_word(thread, python->thread_frame);
    return python->has_cframe && frame ? user_word(frame + python->cframe_frame) : frame;
}

/*
 * Tells whether a code object is the one that calls autograd's engine: _engine_run_backward or, before PyTorch 2.3,
 * backward or grad in autograd/__init__.py. Each `not_` value is 0 on a match, so that the test needs no branch.
 */
INLINE bool calls_the_engine(struct python *python, u64 code)
{
    u64 name[2], file = user_word(code + python->code_filename);
    read_user(name, sizeof(name), (void *)(user_word(code + python->code_name) + python->string_data));
    u64 not_autograd = user_word(file + python->string_data + user_word(file + OBJECT_SIZE) - 16) ^ TEXT_GRAD_INI;
    u64 not_engine_run = (name[0] ^ TEXT_ENGINE_) | (name[1] ^ TEXT_RUN_BACK);
    u64 not_backward = (name[0] ^ TEXT_BACKWARD) | not_autograd;
    u64 not_grad = (name[0] << 24 ^ TEXT_GRAD << 24) | not_autograd;
    not_engine_run |= -not_engine_run;
    not_backward |= -not_backward;
    not_grad |= -not_grad;
    OPAQUE(not_engine_run);
    OPAQUE(not_backward);
    OPAQUE(not_grad);
    return (s64)(not_engine_run & not_backward & not_grad) >= 0;
}

/* Returns the frame of the one other thread that waits in backward(), or 0 if there is none or more than one. */
INLINE u64 frame_waiting_in_backward(struct python *python, struct thread *thread)
{
    u64 state = user_word(python->threads_head);
    thread->waiting_frame = 0;
    LOOP (int i = 0; state && i < MAX_WAITING_THREADS; i++) {
        u64 frame = state == REREAD(thread->python_state) ? 0 : frame_of_state(python, state);
        if (frame && calls_the_engine(python, user_word(frame + python->frame_code) & ~7ULL)) {
            if (REREAD(thread->waiting_frame))
                return 0;
            thread->waiting_frame = frame;
        }
        state = user_word(state + python->thread_next);
    }
    return REREAD(thread->waiting_frame);
}

/*
 * Ops release the GIL, so the current thread's PyThreadState is searched for by its thread ID. The one found last time
 * is checked again, as a thread can drop its state and make another.
 */
INLINE u64 innermost_frame(struct python *python, struct thread *thread)
{
    u64 frame = thread->python_state ? frame_of_own_state(python, thread, thread->python_state) : 0;
    if (frame)
        return frame;
    u64 state = user_word(python->threads_head);
    LOOP (int i = 0; state && i < MAX_PYTHON_THREADS; i++) {
        if ((frame = frame_of_own_state(python, thread, state))) {
            thread->python_state = state;
            return frame;
        }
        state = user_word(state + python->thread_next);
    }
    thread->python_state = 0;
    thread->stack.cut = state != 0;
    return 0;
}

/*
 * Returns the first frame of the walk. Autograd's threads borrow the frames of the thread that waits in backward().
 * Hooks and checkpoints give them frames of their own too, and then the walk goes on at thread->waiting_frame.
 */
INLINE u64 first_frame(struct python *python, struct thread *thread)
{
    thread->own_frame = innermost_frame(python, thread);
    thread->waiting_frame = 0;
    if (!REREAD(thread->own_frame) || REREAD(thread->serves_backward))
        thread->waiting_frame = frame_waiting_in_backward(python, thread);
    if (REREAD(thread->own_frame))
        return REREAD(thread->own_frame);
    u64 frame = REREAD(thread->waiting_frame);
    thread->waiting_frame = 0;
    thread->stack.borrowed = frame != 0;
    /* Older releases, such as 2.2, do not name their threads. */
    thread->serves_backward |= REREAD(thread->stack.borrowed);
    return frame;
}

/* Copies a frame into the buffer, and returns its offset. Its callers mostly lie just below it, so they come too. */
INLINE u64 load_frame(struct thread *thread, u64 frame, u64 size, u64 sp)
{
    u64 offset = frame - thread->buffer_start;
    if (offset < thread->buffer_size)
        return offset;
    size &= MAX_FRAME_BYTES - 1;
    /* The shim frames of 3.12 and later are on the native stack. They get their own place, so as to evict nothing. */
    if (frame - sp < 1 << 20) {
        offset = PAGE_BYTES + MAX_FRAME_BYTES;
        return read_user(&thread->buffer[offset / 8], size, (void *)frame) ? NOWHERE : offset;
    }
    offset = frame & (PAGE_BYTES - 1);
    thread->buffer_start = frame - offset;
    thread->buffer_size = offset + 1;
    return read_user(thread->buffer, offset + size, (void *)(frame - offset)) ? NOWHERE : offset;
}

INLINE u64 first_local(struct python *python, u64 frame)
{
    return user_word(frame + python->frame_local) & ~7ULL;
}

/* Fills thread->frames, and returns `hash` with them mixed in. */
INLINE u64 walk_python(struct process *process, struct thread *thread, u64 sp, u64 hash)
{
    struct python *python = &process->python;
    thread->stack.python_frames = thread->stack.module = 0;
    u64 frame = python->threads_head ? first_frame(python, thread) : 0;
    thread->buffer_size = 0;
    LOOP (u32 i = 0; frame && i < MAX_PYTHON_FRAMES; i++) {
        u64 at = load_frame(thread, frame, python->frame_size, sp);
        if (at == NOWHERE)
            break;
        /* Python 3.14 keeps tags in the low bits of a reference. */
        u64 code = buffer_word(thread, at + python->frame_code) & ~7ULL;
        u64 marker = buffer_word(thread, at + python->frame_marker) >> python->frame_marker % 8 * 8;
        u64 position = (buffer_word(thread, at + python->frame_position) & python->position_mask) |
                       (marker & python->marker_mask) << POSITION_BITS;
        thread->frames[i].code = code;
        thread->frames[i].position = position;
        thread->frames[i].anchor = frame;
        thread->stack.python_frames = i + 1;
        /* Without a branch: if this is the first frame that runs module_code, keep it in stack.module. */
        u64 differs = (code ^ process->module_code) | REREAD(thread->stack.module);
        differs |= -differs;
        OPAQUE(differs);
        thread->stack.module |= frame & ((differs >> 63) - 1);
        hash = mix(mix(hash, code), position);
        frame = buffer_word(thread, at + python->frame_previous);
        /* Without a branch: if this was the thread's last frame, go on with those of the waiting thread. */
        u64 has_caller = frame | -frame, waiting = REREAD(thread->waiting_frame), has_waiting = waiting | -waiting;
        OPAQUE(has_caller);
        OPAQUE(has_waiting);
        u64 switch_mask = (s64)(has_waiting & ~has_caller) >> 63;
        thread->stack.borrowed |= (i + 2) & switch_mask;
        thread->waiting_frame = waiting & ~switch_mask;
        frame |= waiting & switch_mask;
    }
    if (frame)
        thread->stack.cut = 1;
    if (thread->stack.module)
        thread->stack.module = first_local(python, thread->stack.module);
    return mix(hash, thread->stack.module & ~process->module_mask);
}

/* Up to 3.11, each call of the interpreter's loop has a cframe on the native stack. */
INLINE void anchor_to_cframes(struct python *python, struct thread *thread)
{
    if (!python->thread_cframe)
        return;
    u64 cframe = user_word(thread->python_state + python->thread_cframe);
    LOOP (u32 i = 0; i < MAX_PYTHON_FRAMES && i < REREAD(thread->stack.python_frames); i++) {
        thread->frames[i].anchor = cframe;
        cframe = user_word(cframe + python->cframe_previous);
    }
}

/* Mixes in the length and the last 31 bytes of a str or a bytes object, whose data is at offset `header`. */
INLINE u64 mix_tail(u64 hash, u64 object, u64 header)
{
    u64 words[4] = {}, length = user_word(object + OBJECT_SIZE);
    /* Without a branch: size = min(length, 31). */
    u64 excess = (s64)(31 - length) >> 63;
    OPAQUE(excess);
    u64 size = (length | excess) & 31;
    read_user(words, size, (void *)(object + header + length - size));
    return mix(mix(mix(mix(mix(hash, length), words[0]), words[1]), words[2]), words[3]);
}

/* Samples may be taken with no probe on the freeing of code, so they tell code objects apart by content. */
INLINE u64 fingerprint(struct python *python, u64 code)
{
    u64 hash = mix(SEED_FINGERPRINT, (u32)user_word(code + python->code_first_line));
    hash = mix_tail(hash, user_word(code + python->code_name), python->string_data);
    hash = mix_tail(hash, user_word(code + python->code_filename), python->string_data);
    return mix_tail(hash, user_word(code + python->code_linetable), BYTES_HEADER);
}

/* The object may end near an unmapped page, so a failed copy is tried again up to the page's end. */
INLINE void copy_object(struct copy *copy, void *bytes, u64 capacity, u64 address, u64 size)
{
    copy->address = address;
    copy->size = size;
    OPAQUE(size);
    if (size <= capacity && !read_user(bytes, size, (void *)address))
        return;
    size = HOST_PAGE_SIZE - (address & (HOST_PAGE_SIZE - 1));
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
INLINE bool announce_code(struct python *python, u32 process, u64 code, u64 code_hash, const bool sampled)
{
    struct code_key key = {.address = code, .process = process};
    u64 *known = codes.lookup(&key);
    if (known && (!sampled || *known == code_hash))
        return true;
    /* A type of 0 is a page that is not resident, which the collector can still read. */
    u64 type = user_word(code + OBJECT_TYPE);
    if (type && type != python->code_type)
        return true;
    u64 table = user_word(code + python->code_linetable);
    u64 size = BYTES_HEADER + user_word(table + OBJECT_SIZE);
    /* A reservation in the ring must have a constant size, so there are three to choose from. */
    bool sent = size <= 1024    ? send_code(python, &key, table, size, 1024)
                : size <= 12288 ? send_code(python, &key, table, size, 12288)
                                : send_code(python, &key, table, size, 122880);
    if (!sent)
        return false;
    codes.update(&key, &code_hash);
    /* In an interrupt, a map can take only a few new entries. A sample can do without: its key has the fingerprint. */
    return sampled || codes.lookup(&key) != NULL;
}

/* Puts the module in an allocation's event, without a branch, so that a model's layers can share their stacks. */
INLINE void note_module(struct process *process, struct thread *thread)
{
    u64 differs = (thread->event.kind ^ EVENT_BLOCK_ALLOCATE) | thread->event.block_pool % (1 << POOL_BITS);
    OPAQUE(differs);
    u64 is_allocation = (s64)(differs - 1) >> 63;
    OPAQUE(is_allocation);
    thread->event.block_module |= thread->stack.module >> 4 & process->module_mask & is_allocation;
}

/* Looks for Module._wrapped_call_impl. Every call of an nn.Module passes through it, with the module as first local. */
INLINE void look_for_module_code(struct process *process, struct thread *thread, struct python_frame *frame)
{
    u64 text[2], name = user_word(frame->code + process->python.code_name);
    read_user(text, sizeof(text), (void *)(name + process->python.string_data));
    if (text[0] == TEXT_WRAPPED && text[1] == TEXT_CALL_IM) {
        process->module_code = frame->code;
        thread->stack.module = first_local(&process->python, frame->anchor);
        note_module(process, thread);
    }
}

/* Announces the stack's next CODES_PER_STAGE code objects. For a sample, it mixes their fingerprints into the key. */
INLINE bool announce_codes(struct process *process, struct thread *thread, const bool sampled)
{
    struct python *python = &process->python;
    LOOP (int i = 0; i < CODES_PER_STAGE && REREAD(thread->codes_announced) < thread->stack.python_frames; i++) {
        struct python_frame *frame = &thread->frames[thread->codes_announced++ % MAX_PYTHON_FRAMES];
        if (!sampled && (process->sizes_word | process->module_mask) && !process->module_code)
            look_for_module_code(process, thread, frame);
        u64 code = frame->code, code_hash = 0;
        if (sampled && user_word(code + OBJECT_TYPE) == python->code_type)
            code_hash = fingerprint(python, code);
        if (sampled)
            thread->stack.key = mix(thread->stack.key, code_hash);
        if (!announce_code(python, thread->process, code, code_hash, sampled))
            return false;
    }
    return true;
}

/* Stack keys are made of code addresses, which can be reused. When a known one is freed, a new epoch retires them. */
int on_code_free(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct code_key key = {.address = ARGUMENT_1(ctx), .process = hit.process};
    struct process *process = processes.lookup(&hit.process);
    if (process)
        charge_hit(process, hit.process, time_if_metered(process));
    if (process && codes.lookup(&key) && codes.delete(&key) == 0)
        __sync_fetch_and_add(&process->epoch, 1);
    return stay_on_the_thread_stack(ctx);
}
