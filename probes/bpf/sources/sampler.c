/* Clock samples. */

int on_sample(void *ctx)
{
    u32 number = current_process();
    struct event event = {.kind = EVENT_SAMPLE_CLOCK, .sample_holding = what_is_held(number)};
    send_sample(ctx, number, &event, COUNT_SAMPLES, false);
    return 0;
}
