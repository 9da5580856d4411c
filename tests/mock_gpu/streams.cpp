// Streams and events, as the driver and the runtime share them.

#include "mock.h"

static int invalidate(Graph* graph, Code code) {
    graph->is_invalid = true;
    return code;
}

int enqueue(Stream stream, Work work) {
    return enqueue_each(stream, [=] { return work; });
}

int enqueue_each(Stream stream, std::function<Work()> make) {
    current_gpu();
    Graph* graph = capture_of(stream);
    if (!graph) {
        push(queue_of(stream), make());
        return SUCCESS;
    }
    graph->work.push_back(std::move(make));
    return graph->is_invalid ? CAPTURE_INVALIDATED : SUCCESS;
}

int record_event(Event* event, Stream stream) {
    *event = {end_of(queue_of(stream)), capture_of(stream) != nullptr};
    return SUCCESS;
}

int wait_for_event(Stream stream, const Event* event) {
    if (!event->position.queue) return SUCCESS;
    if (event->is_captured && event->position.queue == queue_of(stream)) return SUCCESS;
    require(!event->is_captured, "a capture stays on one stream, which is all that the mock knows");
    if (Graph* graph = capture_of(stream)) return invalidate(graph, CAPTURE_ISOLATION);
    return enqueue(stream, [position = event->position] { return demand(position); });
}

int query_event(const Event* event) {
    LOCK_DRIVER();
    if (event->is_captured) return CAPTURED_EVENT;
    if (breaks_a_capture()) return CAPTURE_UNSUPPORTED;
    return !event->position.queue || poll(event->position) ? SUCCESS : NOT_READY;
}

// The host may not look at a stream that is capturing, nor at any other in some modes.
static int check_capture(Stream stream) {
    LOCK_DRIVER();
    if (Graph* graph = capture_of(stream)) return invalidate(graph, CAPTURE_UNSUPPORTED);
    return breaks_a_capture() ? CAPTURE_UNSUPPORTED : SUCCESS;
}

int query_stream(Stream stream) {
    if (const int code = check_capture(stream)) return code;
    return poll(end_of(queue_of(stream))) ? SUCCESS : NOT_READY;
}

// For a kernel that mock_gpu.py runs on the host. A launch disturbs no capture on another stream.
extern "C" int mock_await_turn(Stream stream) {
    bind_context();
    if (LOCK_DRIVER(); capture_of(stream)) return CAPTURE_UNSUPPORTED;
    wait_for(end_of(queue_of(stream)));
    return SUCCESS;
}

// Other threads may use the driver while it waits.
int synchronize(Stream stream) {
    if (const int code = check_capture(stream)) return code;
    wait_for(end_of(queue_of(stream)));
    return SUCCESS;
}
