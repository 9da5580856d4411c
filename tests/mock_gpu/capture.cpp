// The capture of CUDA graphs, and the calls that it forbids to each thread.

#include <map>
#include <thread>

#include "mock.h"

enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };
enum Status { NONE, ACTIVE, INVALIDATED };

struct Capture {
    Graph* graph;
    Mode mode;
    std::thread::id thread;
};

static thread_local Mode thread_mode = GLOBAL;

// The driver's lock guards these.
static auto& captures() {
    static auto& captures = *new std::map<Queue*, Capture>;
    return captures;
}

Graph* capture_of(Stream stream) {
    const auto found = captures().find(queue_of(stream).get());
    return found == captures().end() ? nullptr : found->second.graph;
}

bool breaks_a_capture() {
    bool breaks = false;
    for (auto& [queue, capture] : captures()) {
        const bool is_own = capture.thread == std::this_thread::get_id();
        const bool forbids = is_own ? capture.mode != RELAXED && thread_mode != RELAXED
                                    : capture.mode == GLOBAL && thread_mode == GLOBAL;
        capture.graph->is_invalid |= forbids;
        breaks |= forbids;
    }
    return breaks;
}

static int read_status(Stream stream, Status* status) {
    LOCK_DRIVER();
    const Graph* graph = capture_of(stream);
    *status = !graph ? NONE : graph->is_invalid ? INVALIDATED : ACTIVE;
    return SUCCESS;
}

extern "C" {

int cuThreadExchangeStreamCaptureMode(Mode* mode) {
    MAY_FAIL(UNKNOWN);
    std::swap(*mode, thread_mode);
    return SUCCESS;
}

int cuStreamIsCapturing(Stream stream, Status* status) {
    MAY_FAIL(UNKNOWN);
    return read_status(stream, status);
}

int cuStreamBeginCapture_v2(Stream stream, Mode mode) {
    LOCK_DRIVER();
    if (uintptr_t(stream) < 2 || capture_of(stream)) return CAPTURE_UNSUPPORTED;
    captures()[queue_of(stream).get()] = {new Graph, mode, std::this_thread::get_id()};
    return SUCCESS;
}

int cuStreamEndCapture(Stream stream, Graph** result) {
    LOCK_DRIVER();
    Graph* graph = capture_of(stream);
    require(graph, "a capture has begun before it ends");
    captures().erase(queue_of(stream).get());
    *result = graph->is_invalid ? nullptr : graph;
    if (*result) return SUCCESS;
    delete graph;
    return CAPTURE_INVALIDATED;
}

int cudaThreadExchangeStreamCaptureMode(Mode* mode) { return cuThreadExchangeStreamCaptureMode(mode); }
int cudaStreamBeginCapture(Stream stream, Mode mode) { return cuStreamBeginCapture_v2(stream, mode); }
int cudaStreamEndCapture(Stream stream, Graph** graph) { return cuStreamEndCapture(stream, graph); }

int cudaStreamIsCapturing(Stream stream, Status* status) {
    bind_context();
    return read_status(stream, status);
}

int cudaStreamGetCaptureInfo(Stream stream, Status* status, uint64_t* id, Graph** graph) {
    LOCK_DRIVER();
    bind_context();
    if (id) *id = uint64_t(capture_of(stream));
    if (graph) *graph = capture_of(stream);
    return read_status(stream, status);
}

int cudaStreamGetCaptureInfo_v2(Stream stream, Status* status, uint64_t* id, Graph** graph) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph);
}

int cudaGraphGetNodes(const Graph* graph, void*, size_t* count) {
    *count = graph->work.size();
    return SUCCESS;
}

int cudaGraphInstantiateWithFlags(Graph** executable, const Graph* graph, uint64_t) {
    *executable = new Graph(*graph);
    return SUCCESS;
}

int cudaGraphLaunch(const Graph* executable, Stream stream) {
    LOCK_DRIVER();
    bind_context();
    for (const auto& make : executable->work) enqueue_each(stream, make);
    poll(end_of(queue_of(stream)));
    return SUCCESS;
}

int cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph, uint64_t flags) {
    return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

int cuGraphLaunch(const Graph* executable, Stream stream) { return cudaGraphLaunch(executable, stream); }

int cudaGraphDestroy(Graph* graph) {
    delete graph;
    return SUCCESS;
}

int cudaGraphExecDestroy(Graph* executable) { return cudaGraphDestroy(executable); }
}
