// The switch of a `vcluster` whose links have delay, loss, a cap on each flow, or sites.
//
//   vwire DELAY_MS LOSS_PERCENT FLOW_RATE SITE_RATE SITE_DELAY_MS SITE_OF_NODE...
//
// A rate of 0 means no cap. The port of a node's NIC has the interface index
// 1000 + 256 × NIC + NODE, and the NIC's MAC address ends in NIC:NODE. Only IPv4 and ARP pass.
// TCP's 64 KiB super-packets stay whole, which makes this cheap, except that they are split around
// each 1,500-byte packet that is lost.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/ip.h>
#include <linux/tcp.h>
#include <linux/virtio_net.h>
#include <malloc.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
    FIRST_PORT = 1000,
    MAX_NODES = 256,
    MAX_HELD = 1 << 18,
    MAX_FRAME = 66000,
    FLOW_BITS = 20,
    SOCKET_BYTES = 128 << 20,
    // This is where an ARP message has the last byte of the IP address that it asks about.
    ARP_TARGET_HOST = 27,
};

// These match the queue that vcluster gives each NIC's cap.
static const double QUEUE_SECONDS = 0.010;
static const double QUEUE_BYTES = 128 << 10;

typedef struct __attribute__((packed)) {
    struct virtio_net_hdr gso;
    struct ethhdr eth;
    struct iphdr ip;
    struct tcphdr tcp;
} Frame;

// A frame that waits to be delivered. Frames that are due together leave in their order of arrival.
typedef struct {
    double due;
    long order;
    int port;
    int length;
    Frame *frame;
} Held;

// Times are in seconds, and rates in bytes a second.
static double delay;
static double loss;
static double flow_rate;
static double site_rate;
static double site_delay;
static int site_of[MAX_NODES];

// These hold the time at which each queue will be empty.
static double flow_free_at[1 << FLOW_BITS];
static double site_free_at[MAX_NODES][MAX_NODES];

// The frame that is due first is at the top of this binary heap.
static Held heap[MAX_HELD];
static int held;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double bytes_per_second(const char *rate) {
    const char *units[] = {"bit", "kbit", "mbit", "gbit"};
    char *unit;
    double value = strtod(rate, &unit) / 8;
    for (int i = 0; i < 4; i++) {
        if (value == 0 || strcasecmp(unit, units[i]) == 0) return value;
        value *= 1000;
    }
    errx(2, "bad rate %s: expected one such as 250mbit", rate);
}

static bool is_before(Held a, Held b) {
    return a.due < b.due || (a.due == b.due && a.order < b.order);
}

static void push(Held added) {
    int i = held++;
    for (; i > 0 && is_before(added, heap[(i - 1) / 2]); i = (i - 1) / 2) {
        heap[i] = heap[(i - 1) / 2];
    }
    heap[i] = added;
}

static Held pop(void) {
    Held first = heap[0];
    Held last = heap[--held];
    int i = 0;
    while (2 * i + 1 < held) {
        int child = 2 * i + 1;
        if (child + 1 < held && is_before(heap[child + 1], heap[child])) child++;
        if (!is_before(heap[child], last)) break;
        heap[i] = heap[child];
        i = child;
    }
    heap[i] = last;
    return first;
}

// Advances `time` to when the bytes have left a queue. Returns false if it has no room for them.
static bool enqueue(double *free_at, double rate, int bytes, double *time) {
    if (rate == 0) return true;
    if (*free_at - *time > QUEUE_SECONDS + QUEUE_BYTES / rate) return false;
    *free_at = (*free_at > *time ? *free_at : *time) + bytes / rate;
    *time = *free_at;
    return true;
}

// Returns the queue of a TCP frame's flow. Two flows share one if their hashes collide.
static double *flow_queue(const Frame *frame, int in_port, int to) {
    uint64_t flow = (uint64_t)in_port << 40 | (uint64_t)to << 32 |
                    (uint64_t)frame->tcp.source << 16 | frame->tcp.dest;
    return &flow_free_at[flow * 0x9e3779b97f4a7c15 >> (64 - FLOW_BITS)];
}

static bool is_cut(int node) {
    char path[64];
    snprintf(path, sizeof path, "/run/vcluster/node%d.cut", node);
    return access(path, F_OK) == 0;
}

// Holds a copy of a frame's `head` bytes of headers, with bytes `start` to `end` of its payload.
static void hold(const Frame *frame, int head, int start, int end, int port, double due) {
    static long order;
    if (held == MAX_HELD) return;
    int length = head + end - start;
    Frame *part = malloc(length);
    if (!part) err(1, "malloc");
    memcpy(part, frame, head);
    memcpy((char *)part + head, (const char *)frame + head + start, end - start);
    // TCP's checksum needs no update, because it is left to the NIC and no receiver checks it.
    if (frame->gso.gso_type) {
        int ip_head = head - offsetof(Frame, ip);
        int ip_length = ip_head + end - start;
        unsigned sum = ntohs(frame->ip.check) + ntohs(frame->ip.tot_len) - ip_length;
        part->tcp.seq = htonl(ntohl(frame->tcp.seq) + start);
        part->tcp.fin &= ip_head + end == ntohs(frame->ip.tot_len);
        part->ip.tot_len = htons(ip_length);
        part->ip.check = htons(sum + (sum >> 16));
        part->gso.hdr_len = head - sizeof part->gso;
    }
    push((Held){.due = due, .order = order++, .port = port, .length = length, .frame = part});
}

// Drops or delays each packet of a frame. Each run of packets that survive goes on as one frame,
// when the last of them is due.
static void route(const Frame *frame, int length, int in_port) {
    bool is_arp = frame->eth.h_proto == htons(ETH_P_ARP);
    bool is_broadcast = frame->eth.h_dest[0] & 1;
    if (!is_arp && (is_broadcast || frame->eth.h_proto != htons(ETH_P_IP))) return;
    const unsigned char *arp = (const unsigned char *)&frame->ip;
    int from = (in_port - FIRST_PORT) % MAX_NODES;
    int to = is_broadcast ? (unsigned char)(arp[ARP_TARGET_HOST] - 1) : frame->eth.h_dest[5];
    if (in_port < FIRST_PORT || is_cut(from) || is_cut(to)) return;

    bool is_tcp = !is_arp && frame->ip.protocol == IPPROTO_TCP;
    bool is_far = site_of[from] != site_of[to];
    double *flow = flow_queue(frame, in_port, to);
    double *link = &site_free_at[site_of[from]][site_of[to]];
    int out_port = in_port - from + to;
    // A frame that is a single packet counts as all headers, so that it is never split.
    int head = frame->gso.gso_type ? (int)offsetof(Frame, tcp) + 4 * frame->tcp.doff : length;
    int payload = length - head;
    int step = frame->gso.gso_type ? frame->gso.gso_size : 1;

    double arrival = now();
    double due = 0;
    int start = 0;
    int end = 0;
    do {
        int size = payload - end < step ? payload - end : step;
        int bytes = head - sizeof frame->gso + size;
        double time = arrival;
        bool survives = (is_arp || drand48() >= loss) &&
                        enqueue(flow, is_tcp ? flow_rate : 0, bytes, &time) &&
                        enqueue(link, is_far ? site_rate : 0, bytes, &time);
        if (survives) {
            end += size;
            due = time + (is_far ? site_delay : delay);
            if (end == payload) hold(frame, head, start, end, out_port, due);
        } else {
            if (end > start) hold(frame, head, start, end, out_port, due);
            end += size;
            start = end;
        }
    } while (end < payload);
}

static bool set_option(int wire, int level, int name, int value) {
    return setsockopt(wire, level, name, &value, sizeof value) == 0;
}

// Only the machine's real root may force a buffer past the system's limit. Others get that limit.
static bool grow_buffer(int wire, int forced, int limited) {
    return set_option(wire, SOL_SOCKET, forced, SOCKET_BYTES) ||
           set_option(wire, SOL_SOCKET, limited, SOCKET_BYTES);
}

// Opens a socket that receives from every port, and can send to any.
static int open_wire(void) {
    int wire = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_ALL));
    bool is_ready = wire >= 0 && set_option(wire, SOL_PACKET, PACKET_VNET_HDR, 1) &&
                    set_option(wire, SOL_PACKET, PACKET_IGNORE_OUTGOING, 1) &&
                    grow_buffer(wire, SO_RCVBUFFORCE, SO_RCVBUF) &&
                    grow_buffer(wire, SO_SNDBUFFORCE, SO_SNDBUF);
    if (!is_ready) err(1, "cannot open a packet socket");
    return wire;
}

static void deliver_due(int wire) {
    while (held > 0 && heap[0].due <= now()) {
        Held next = pop();
        struct sockaddr_ll port = {
            .sll_family = AF_PACKET,
            .sll_protocol = next.frame->eth.h_proto,
            .sll_ifindex = next.port,
        };
        // A frame that the port refuses is lost, as it would be in a real switch.
        sendto(wire, next.frame, next.length, 0, (struct sockaddr *)&port, sizeof port);
        free(next.frame);
    }
}

// Sleeps until a frame arrives or a held one is due.
static void wait_for_work(int wire) {
    double seconds = held > 0 ? heap[0].due - now() : 1;
    if (seconds <= 0) return;
    struct timespec limit = {.tv_sec = seconds, .tv_nsec = (seconds - (long)seconds) * 1e9};
    ppoll(&(struct pollfd){.fd = wire, .events = POLLIN}, 1, &limit, NULL);
}

int main(int argc, char **argv) {
    if (argc < 7 || argc > 6 + MAX_NODES) {
        errx(2, "expected DELAY_MS LOSS_PERCENT FLOW_RATE SITE_RATE SITE_DELAY_MS SITE_OF_NODE...");
    }
    delay = atof(argv[1]) / 1e3;
    loss = atof(argv[2]) / 100;
    flow_rate = bytes_per_second(argv[3]);
    site_rate = bytes_per_second(argv[4]);
    site_delay = atof(argv[5]) / 1e3;
    for (int i = 6; i < argc; i++) site_of[i - 6] = atoi(argv[i]);
    srand48(time(NULL));
    // Freed frames stay with the allocator, which spares page faults for the next ones.
    mallopt(M_TRIM_THRESHOLD, 1 << 28);

    Frame *frame = malloc(MAX_FRAME);
    if (!frame) err(1, "malloc");
    int wire = open_wire();
    // The parent exits only now, so vcluster starts no node before the switch is listening.
    if (daemon(1, 1) != 0) err(1, "daemon");
    for (;;) {
        deliver_due(wire);
        struct sockaddr_ll port;
        socklen_t port_size = sizeof port;
        int length = recvfrom(wire, frame, MAX_FRAME, 0, (struct sockaddr *)&port, &port_size);
        if (length > 0) {
            route(frame, length, port.sll_ifindex);
        } else {
            wait_for_work(wire);
        }
    }
}
