// Times OpenMAMA on payloads that bench/cases/openmama.py has written to a file.
//
// Usage: openmama_peer books|merge FILE DICTIONARY SECONDS
// A record of FILE is a subject's number (u32), a length (u32) and a payload. A subject's first
// record is its image. Prints nanoseconds of CPU per update, and a figure that shows the work was
// done: the levels in all books, or the image's last sequence number.

#include <mama/mamacpp.h>
#include <mamda/MamdaCommonFields.h>
#include <mamda/MamdaOrderBook.h>
#include <mamda/MamdaOrderBookFields.h>
#include <mamda/MamdaOrderBookListener.h>

#include <cstdint>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <string>
#include <vector>

using namespace Wombat;

struct Record {
    uint32_t subject;
    std::string payload;
};

static double cpuNanoseconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static mamaMsg parsed(const Record& record) {
    mamaMsg message = nullptr;
    mamaMsg_createFromByteBuffer(&message, record.payload.data(), record.payload.size());
    return message;
}

// Each update is decoded into one reused message and applied.
static void books(std::vector<Record>& images, std::vector<Record>& updates, double budget) {
    std::vector<MamdaOrderBookListener> listeners(images.size());
    mamaMsg reused = parsed(updates[0]);
    MamaMsg message;
    message.createFromMsg(reused);
    auto apply = [&](Record& record, short type) {
        mamaMsg_setNewBuffer(reused, &record.payload[0], record.payload.size());
        listeners[record.subject].onMsg(nullptr, message, type);
    };
    double spent = 0, count = 0;
    while (spent < budget) {
        for (Record& image : images) apply(image, MAMA_MSG_TYPE_BOOK_INITIAL);
        double start = cpuNanoseconds();
        for (Record& update : updates) apply(update, MAMA_MSG_TYPE_BOOK_UPDATE);
        spent += cpuNanoseconds() - start;
        count += updates.size();
    }
    size_t levels = 0;
    for (MamdaOrderBookListener& listener : listeners) {
        const MamdaOrderBook* book = listener.getOrderBook();
        for (auto level = book->bidBegin(); level != book->bidEnd(); ++level) levels++;
        for (auto level = book->askBegin(); level != book->askEnd(); ++level) levels++;
    }
    printf("result %f %zu\n", spent / count, levels);
}

// The updates are decoded beforehand, and are few enough to stay in the processor's cache.
static void merge(const Record& first, const std::vector<Record>& updates, double budget) {
    mamaMsg image = parsed(first);
    std::vector<mamaMsg> messages;
    for (size_t at = updates.size() - 16; at < updates.size(); at++) {
        messages.push_back(parsed(updates[at]));
    }
    double start = cpuNanoseconds(), count = 0;
    while (cpuNanoseconds() - start < budget) {
        for (int turn = 0; turn < 100; turn++) {
            for (mamaMsg message : messages) mamaMsg_applyMsg(image, message);
            count += messages.size();
        }
    }
    double spent = cpuNanoseconds() - start;
    mama_seqnum_t last = 0;
    mamaMsg_getSeqNum(image, &last);
    printf("result %f %lu\n", spent / count, static_cast<unsigned long>(last));
}

int main(int argc, char** argv) {
    if (argc != 5) return 2;
    Mama::loadBridge("qpid");
    Mama::open();
    MamaDictionary dictionary;
    dictionary.populateFromFile(argv[3]);
    MamdaCommonFields::setDictionary(dictionary);
    MamdaOrderBookFields::setDictionary(dictionary);

    std::vector<Record> images, updates;
    std::ifstream file(argv[2], std::ios::binary);
    for (uint32_t head[2]; file.read(reinterpret_cast<char*>(head), sizeof head);) {
        Record record{head[0], std::string(head[1], 0)};
        file.read(&record.payload[0], head[1]);
        if (record.subject == images.size()) {
            images.push_back(record);
        } else {
            updates.push_back(record);
        }
    }
    if (images.empty() || updates.size() < 16) return 2;
    double budget = std::stod(argv[4]) * 1e9;
    if (std::string(argv[1]) == "books") {
        books(images, updates, budget);
    } else {
        merge(images[0], updates, budget);
    }
}
