/* Reads the tensors among an op's arguments. Each set of shapes is sent once, and each tensor's storage every time. */

#define INPUT_STEPS_PER_STAGE 48
/* A program may make 33 tail calls. */
#define MAX_INPUT_STAGES 30
/* A TensorImpl holds up to this many sizes itself, and points to any more. */
#define INLINE_DIMENSIONS 5
/* From a TensorImpl's number of dimensions, past its sizes, strides and storage offset, to its number of elements. */
#define WORDS_TO_ELEMENTS 12
/* A c10::IValue is a payload and then a tag. */
#define IVALUE_BYTES 16
#define TAG_TENSOR 1
#define MAX_BOXED_ARGUMENTS 64
/* c10::IListRefTag */
#define LIST_UNBOXED 0
#define LIST_BOXED 1
#define LIST_MATERIALIZED 2

BPF_ARRAY(plans, struct plan, MAX_OPS);

INLINE struct open_op *innermost_op(struct thread *thread)
{
    return &thread->ops[(REREAD(thread->op_depth) - 1) % MAX_OP_DEPTH];
}

/* Makes the cursor read `items` tensors next, from the address `item` on. */
INLINE void point_at(struct input_cursor *cursor, u64 item, u64 items, u8 stride)
{
    cursor->item = item;
    cursor->left = items;
    cursor->stride = stride;
    cursor->tagged = stride == IVALUE_BYTES;
}

/* Returns false if the memory does not look like a std::vector's begin, end and capacity. */
INLINE bool point_at_vector(struct input_cursor *cursor, u64 vector, const u8 stride)
{
    u64 bounds[3];
    read_user(bounds, sizeof(bounds), (void *)vector);
    bool sound = bounds[1] - bounds[0] <= bounds[2] - bounds[0] && bounds[2] - bounds[0] < 1 << 26;
    point_at(cursor, bounds[0], sound ? (bounds[1] - bounds[0]) / stride : 0, stride);
    return sound;
}

/* A c10::List keeps a vector of IValues after its reference counts. */
INLINE bool point_at_list(struct input_cursor *cursor, u64 list)
{
    return point_at_vector(cursor, list + (has_wide_counts(user_word(list + 16)) ? 24 : 16), IVALUE_BYTES);
}

INLINE void note_node(struct open_op *op, bool accumulates)
{
    op->is_node = 1;
    op->accumulates = accumulates;
}

INLINE void open_argument(struct process *process, struct thread *thread, struct plan_entry *entry)
{
    struct input_cursor *cursor = &thread->cursor;
    u64 word = cursor->words[entry->word % ARGUMENT_WORDS], head[3] = {};
    u8 passing = entry->passing;
    cursor->argument = entry->argument;
    cursor->in_list = passing >= PASSING_ARRAY && passing != PASSING_NODE;
    if (passing == PASSING_TENSOR)
        return point_at(cursor, word, 1, 8);
    if (passing == PASSING_ARRAY)
        return point_at(cursor, word, cursor->words[(entry->word + 1) % ARGUMENT_WORDS], 8);
    read_user(head, sizeof(head), (void *)word);
    if (passing == PASSING_OPTIONAL)
        point_at(cursor, word, (u8)head[1] & 1, 8);
    else if (passing == PASSING_OLD_OPTIONAL)
        point_at(cursor, word + 8, (u8)head[0] & 1, 8);
    else if (passing == PASSING_NODE)
        note_node(innermost_op(thread), head[0] == process->accumulator_vtable);
    else if (passing == PASSING_LIST)
        point_at_list(cursor, head[0]);
    else if ((u32)head[2] == LIST_UNBOXED)
        point_at(cursor, head[0], head[1], 8);
    else if ((u32)head[2] == LIST_BOXED)
        point_at_list(cursor, user_word(head[0]));
    else if ((u32)head[2] == LIST_MATERIALIZED)
        cursor->indirect = point_at_vector(cursor, head[0], 8);
}

/* The tags of other types change between releases, so a list is known by having a tensor first. */
INLINE void open_boxed_argument(struct thread *thread)
{
    struct input_cursor *cursor = &thread->cursor;
    u64 value[2], address = cursor->words[0] + cursor->entry * IVALUE_BYTES;
    read_user(value, sizeof(value), (void *)address);
    cursor->argument = cursor->entry;
    cursor->in_list = 0;
    if ((u32)value[1] == TAG_TENSOR)
        return point_at(cursor, address, 1, 8);
    cursor->in_list = value[0] >> 16 && (u32)value[1] && point_at_list(cursor, value[0]) && cursor->left &&
                      (u32)user_word(cursor->item + 8) == TAG_TENSOR;
    if (!cursor->in_list)
        cursor->left = 0;
}

/* `words` is a copy of a TensorImpl, from its number of dimensions on. */
INLINE void add_shape(struct thread *thread, u64 *words, bool defined)
{
    struct signature_record *signature = &thread->signature;
    u64 at = REREAD(signature->shapes), dimensions = defined ? words[0] : 0;
    if (at >= MAX_SHAPES) {
        signature->cut = 1;
        return;
    }
    struct shape *shape = &thread->shapes[at];
    signature->shapes = at + 1;
    shape->argument = thread->cursor.argument;
    shape->dimensions = dimensions;
    shape->dtype = defined ? words[WORDS_TO_ELEMENTS + 1] : NO_TENSOR;
    shape->elements = words[WORDS_TO_ELEMENTS];
    if (dimensions > INLINE_DIMENSIONS)
        read_user(words + 1, sizeof(shape->sizes), (void *)words[1]);
    u64 key = mix(signature->key, *(u64 *)shape);
    dimensions = REREAD(shape->dimensions);
#pragma unroll
    for (u64 i = 0; i < MAX_DIMENSIONS; i++) {
        /* The words after the last size are stale. They are zeroed, so that equal shapes have equal keys. */
        u64 is_used = i - dimensions;
        OPAQUE(is_used);
        key = mix(key, shape->sizes[i] = words[1 + i] & (s64)is_used >> 63);
    }
    signature->key = key;
}

/* An AutogradMeta has a name, then the gradient and its function. The name is one word in the old C++ ABI. */
INLINE void send_sighting(struct process *process, struct thread *thread, u64 tensor, u64 storage, u64 meta)
{
    u64 words[7] = {}, data = data_of_storage(storage), depth = REREAD(thread->op_depth);
    if (meta)
        read_user(words, sizeof(words), (void *)meta);
    /* In the new ABI, an empty or short std::string points into itself. */
    bool is_new_abi = words[1] == meta + 24;
    u64 gradient = is_new_abi ? words[5] : words[2], function = is_new_abi ? words[6] : words[3];
    bool differentiable = function || words[0] == process->leaf_vtable;
    bool accumulated = depth > 1 && thread->ops[(depth - 2) % MAX_OP_DEPTH].accumulates && !thread->cursor.argument;
    thread->differentiable |= differentiable;
    begin_tensor_event(thread, EVENT_TENSOR_SEEN, tensor, data);
    thread->event.tensor_flags = differentiable * SEEN_DIFFERENTIABLE | !!function * SEEN_HAS_HISTORY |
                                 accumulated * SEEN_ACCUMULATED | (depth == 1) * SEEN_OUTERMOST;
    send_tensor_event(thread);
    /* A gradient that is undefined has no storage. */
    u64 gradient_data = gradient && !function ? data_of_storage(first_field(gradient)) : 0;
    if (gradient_data) {
        thread->event.kind = EVENT_TENSOR_GRADIENT;
        thread->event.tensor_data = gradient_data;
        thread->event.tensor_owner_data = data;
        send_tensor_event(thread);
    }
}

INLINE void read_item(struct process *process, struct thread *thread)
{
    struct input_cursor *cursor = &thread->cursor;
    u64 value[2] = {}, sizes = process->sizes_word & 15, *words = thread->tensor;
    read_user(value, cursor->tagged ? 16 : 8, (void *)cursor->item);
    u64 tensor = cursor->indirect ? user_word(value[0]) : value[0];
    cursor->item += cursor->stride;
    cursor->left--;
    read_user(words, 8 * (sizes + WORDS_TO_ELEMENTS + 2), (void *)tensor);
    /* The undefined tensor is one static object, with no references. */
    bool defined = (u32)words[1] && (!cursor->tagged || (u32)value[1] == TAG_TENSOR);
    if (defined || cursor->in_list)
        add_shape(thread, words + sizes, defined);
    if (!defined)
        return;
    u64 *fields = words + 2 + has_wide_counts(words[2]);
    send_sighting(process, thread, tensor, fields[0], fields[1]);
}

INLINE void finish_inputs(struct thread *thread)
{
    struct signature_record *signature = &thread->signature;
    u64 key = mix(mix(mix(signature->key, signature->arguments), signature->lists), signature->cut);
    u64 shapes = REREAD(signature->shapes);
    if (!announced.lookup(&key)) {
        signature->kind = DETAIL_SIGNATURE;
        signature->key = key;
        if (shapes > MAX_SHAPES ||
            details.ringbuf_output(signature, sizeof(*signature) + shapes * sizeof(struct shape), BPF_RB_NO_WAKEUP))
            return;
        mark_announced(key);
    }
    innermost_op(thread)->signature = key;
}

/* Reads one tensor or opens one argument, and tells whether all inputs have been read. */
INLINE bool step_through_inputs(struct process *process, struct thread *thread, struct plan *plan, bool boxed)
{
    struct input_cursor *cursor = &thread->cursor;
    if (REREAD(cursor->left)) {
        read_item(process, thread);
        return false;
    }
    u64 entry = REREAD(cursor->entry);
    if (entry >= (boxed ? thread->signature.arguments : plan->entries))
        return true;
    cursor->indirect = 0;
    if (boxed)
        open_boxed_argument(thread);
    else
        open_argument(process, thread, &plan->entry[entry % MAX_TENSOR_ARGUMENTS]);
    thread->signature.lists |= (u64)cursor->in_list << cursor->argument % 64;
    cursor->entry = entry + 1;
    return false;
}

int uprobe_inputs(struct pt_regs *ctx)
{
    struct thread *thread = known_thread(bpf_get_current_pid_tgid());
    if (!thread)
        return 0;
    struct process *process = processes.lookup(&thread->process);
    u32 op = innermost_op(thread)->op;
    struct plan *plan = plans.lookup(&op);
    if (!process || !plan)
        return 0;
    LOOP (int i = 0; i < INPUT_STEPS_PER_STAGE; i++) {
        if (step_through_inputs(process, thread, plan, innermost_op(thread)->op == BOXED_OP)) {
            finish_inputs(thread);
            return 0;
        }
    }
    if (++thread->cursor.stages < MAX_INPUT_STAGES)
        uprobe_stages.call(ctx, STAGE_INPUTS);
    thread->signature.cut = 1;
    finish_inputs(thread);
    return 0;
}

/* Starts to read the inputs of the op that has just been opened. `stack` is the vector of a boxed call's arguments. */
INLINE void read_inputs(struct pt_regs *ctx, struct thread *thread, struct hit *hit, u64 stack)
{
    struct input_cursor *cursor = &thread->cursor;
    u32 op = hit->argument;
    struct plan *plan = plans.lookup(&op);
    if (!plan)
        return;
    struct signature_record signature = {.arguments = plan->arguments, .key = SEED_SIGNATURE};
    if (op == BOXED_OP) {
        if (!stack || !point_at_vector(cursor, stack, IVALUE_BYTES) || cursor->left > MAX_BOXED_ARGUMENTS)
            return;
        signature.arguments = cursor->left;
        cursor->words[0] = cursor->item;
    } else if (plan->known) {
        u64 registers[ARGUMENT_REGISTERS] = {EVERY_ARGUMENT(ctx)};
        __builtin_memcpy(cursor->words, registers, sizeof(registers));
        if (plan->known == PLAN_USES_STACK)
            read_user(cursor->words + ARGUMENT_REGISTERS, sizeof(cursor->words) - sizeof(registers),
                      (void *)STACK_ARGUMENTS(hit->entry_sp));
    } else {
        return;
    }
    thread->signature = signature;
    cursor->entry = cursor->left = cursor->stages = 0;
    uprobe_stages.call(ctx, STAGE_INPUTS);
}
