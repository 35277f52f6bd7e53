/* A hardware watchpoint on a container's length shows which line adds to it. The cookie is the length's address. */

int on_watchpoint(void *ctx)
{
    struct event event = {.kind = EVENT_HEAP_RESIZE};
    event.heap_address = bpf_get_attach_cookie(ctx);
    event.heap_size = user_word(event.heap_address);
    send_sample(ctx, current_process(), &event, COUNT_HEAP, false);
    return 1; /* See sample_unwind. */
}
