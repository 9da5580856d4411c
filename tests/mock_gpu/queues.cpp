// The device: one thread that runs the work of every queue, in each queue's order.
//
// Work that runs by itself shows a write that comes too early. Lazy work, which runs only when it
// is waited for, shows a read that comes too early. So tests run both ways.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <set>
#include <thread>

#include "mock.h"

struct Queue {
    int gpu = current_gpu();
    std::deque<Work> work;
    size_t done = 0, polled = 0, demanded = 0;
};

struct Device {
    std::mutex lock;
    std::condition_variable asked, advanced;
    // The queues that have work.
    std::set<std::shared_ptr<Queue>> busy;
    std::map<int, std::shared_ptr<Queue>> default_queues;
    bool is_held = false, is_running = false;
};

using Guard = std::unique_lock<std::mutex>;

static Device& device() {
    static auto& device = *new Device;
    return device;
}

bool is_lazy() { return setting("MOCK_GPU_LAZY", 0); }

static bool has_due_work(const Queue& queue) {
    return queue.done < std::max(queue.demanded, device().is_held ? 0 : queue.polled);
}

// Returns false if the work has to wait.
static bool run_next(const std::shared_ptr<Queue>& queue, Guard& guard) {
    Work& work = queue->work.front();
    guard.unlock();
    const bool is_done = work();
    guard.lock();
    if (!is_done) return false;
    queue->work.pop_front();
    ++queue->done;
    if (queue->work.empty()) device().busy.erase(queue);
    device().advanced.notify_all();
    return true;
}

static void run() {
    Guard guard(device().lock);
    for (;;) {
        bool has_moved = false, is_blocked = false;
        for (const auto& queue : std::set(device().busy)) {
            while (has_due_work(*queue) && run_next(queue, guard)) has_moved = true;
            is_blocked |= has_due_work(*queue);
        }
        if (has_moved) continue;
        if (is_blocked) device().asked.wait_for(guard, std::chrono::microseconds(300));
        else device().asked.wait(guard);
    }
}

Stream make_stream() { return new std::shared_ptr<Queue>(new Queue); }

std::shared_ptr<Queue> queue_of(Stream stream) {
    if (uintptr_t(stream) > 2) return *stream;
    const Guard guard(device().lock);
    auto& queue = device().default_queues[current_gpu()];
    if (!queue) queue = std::make_shared<Queue>();
    return queue;
}

void push(const std::shared_ptr<Queue>& queue, Work work) {
    const Guard guard(device().lock);
    if (!std::exchange(device().is_running, true)) std::thread(run).detach();
    queue->work.push_back(std::move(work));
    if (!is_lazy()) queue->polled = queue->done + queue->work.size();
    device().busy.insert(queue);
    device().asked.notify_one();
}

Position end_of(const std::shared_ptr<Queue>& queue) {
    const Guard guard(device().lock);
    return {queue, queue->done + queue->work.size()};
}

static bool ask(const Position& position, size_t& limit) {
    const Guard guard(device().lock);
    if (limit < position.count) {
        limit = position.count;
        device().asked.notify_one();
    }
    return position.queue->done >= position.count;
}

bool poll(const Position& position) { return ask(position, position.queue->polled); }
bool demand(const Position& position) { return ask(position, position.queue->demanded); }

void wait_for(const Position& position) {
    demand(position);
    Guard guard(device().lock);
    device().advanced.wait(guard, [&] { return position.queue->done >= position.count; });
}

void wait_for_device(int gpu) {
    std::vector<Position> ends;
    Guard guard(device().lock);
    for (const auto& queue : device().busy) {
        if (queue->gpu == gpu) ends.push_back({queue, queue->done + queue->work.size()});
    }
    guard.unlock();
    for (const auto& end : ends) demand(end);
    for (const auto& end : ends) wait_for(end);
}

extern "C" {

// While the device is held, only a call that blocks makes work run.
void mock_hold(bool hold) {
    const Guard guard(device().lock);
    device().is_held = hold;
    device().asked.notify_one();
}

// Keeps a stream busy, as a long kernel would.
void mock_compute(Stream stream, double seconds) {
    using Clock = std::chrono::steady_clock;
    LOCK_DRIVER();
    bind_context();
    enqueue(stream, [=, start = Clock::time_point()]() mutable {
        if (start == Clock::time_point()) start = Clock::now();
        return std::chrono::duration<double>(Clock::now() - start).count() >= seconds;
    });
}

// A kernel's first launch, which waits for the whole device with the driver's lock held.
void mock_lazy_load() {
    LOCK_DRIVER();
    bind_context();
    wait_for_device();
}
}
