/* A stand-in for OpenMAMA: it loads the bridge, gives it the functions that it calls, and carries out
 * one command for each line of standard input. Whatever the bridge calls back is printed as a line.
 *
 * Usage: host LIBRARY [PROPERTY=VALUE]...        A dash stands for a null pointer.
 *
 *   subscribe ID QUEUE basic|data|group|wildcard SOURCE SYMBOL
 *   destroy ID
 *   send ROOT SOURCE SYMBOL INBOX_ID PAYLOAD
 *   reply INBOX PAYLOAD
 *   pause QUEUE, resume QUEUE
 */

#include <dlfcn.h>
#include <poll.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { QUEUES = 2, SUBSCRIPTIONS = 64, ACTIVATING = 3, ACTIVATED = 4, GROUP = 1, REQUEST = 1 };

typedef struct {
  unsigned char *bytes;
  size_t len;
  int kind;
  char inbox[1024];
} Message;

typedef struct {
  void (*callback)(void *, void *);
  void *closure;
} Event;

typedef struct {
  int pipe[2];
  int is_paused;
  Message message;
} Queue;

typedef struct {
  void *bridge;
  int type;
  int looks_until_active; /* As if another thread were still making it. */
  char source[256];
} Subscription;

typedef struct {
  void *on_create;
  void (*on_error)(const Subscription *, int, void *, const char *, void *);
  void *on_message, *on_quality, *on_gap, *on_recap_request;
  void (*on_destroy)(const Subscription *, void *);
} SubscriptionCallbacks;

typedef struct {
  void *on_create;
  void (*on_error)(void *, int, const char *, void *);
  void (*on_destroy)(void *, void *);
  void *on_success;
} PublisherCallbacks;

static char **properties;
static void *library, *transport;
static Queue queues[QUEUES];
static Subscription subscriptions[SUBSCRIPTIONS];

#define CALL(name, types, ...) ((int(*) types)dlsym(library, "tickwellBridge" name))(__VA_ARGS__)

/* What the bridge calls. */

void mama_log(int level, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  flockfile(stdout);
  printf("log %d ", level);
  vprintf(format, arguments);
  puts("");
  funlockfile(stdout);
  va_end(arguments);
}

const char *mama_getProperty(const char *name) {
  size_t len = strlen(name);
  for (char **each = properties; *each; each++)
    if (!strncmp(*each, name, len) && (*each)[len] == '=') return *each + len + 1;
  return NULL;
}

int mamaBridgeImpl_setReadOnlyProperty(void *, const char *name, const char *value) {
  printf("property %s %s\n", name, value);
  return 0;
}

int mamaTransport_getBridgeTransport(void *const *parent, void **result) {
  *result = *parent;
  return 0;
}

void mamaTransportImpl_invokeTransportCallback(void *, int event, short, void *) {
  static const char *const names[] = {"connect", "connect-failed", "reconnect", "disconnect"};
  printf("transport %s\n", names[event]);
}

int mamaQueue_enqueueEvent(const Queue *queue, void (*callback)(void *, void *), void *closure) {
  Event event = {callback, closure};
  return write(queue->pipe[1], &event, sizeof event) != sizeof event;
}

Message *mamaQueueImpl_getMsg(Queue *queue) { return &queue->message; }

int mamaMsgImpl_setMsgBuffer(Message *message, const void *bytes, uint32_t len, char) {
  free(message->bytes);
  message->bytes = memcpy(malloc(len), bytes, len);
  message->len = len;
  return 0;
}

int mamaMsgImpl_getBridgeMsg(Message *message, Message **result) {
  *result = message;
  return 0;
}

int mamaMsg_getByteBuffer(const Message *message, const void **bytes, size_t *len) {
  *bytes = message->bytes;
  *len = message->len;
  return 0;
}

/* The bridge needs these two only for a message that the one above cannot serialise. */
int mamaMsgImpl_getPayloadId(void) { abort(); }
int mamaMsgImpl_getPayloadBuffer(void) { abort(); }

int baseBridgeMamaMsgImpl_setMsgType(Message *message, int kind) {
  message->kind = kind;
  return 0;
}

int baseBridgeMamaMsgImpl_setInboxName(Message *message, const char *name) {
  return snprintf(message->inbox, sizeof message->inbox, "%s", name) < 0;
}

int baseBridgeMamaMsgImpl_getInboxName(const Message *message, const char **name) {
  *name = message->inbox;
  return 0;
}

int baseBridgeMamaMsgReplyHandleImpl_getInboxName(const char *handle, const char **name) {
  *name = handle;
  return 0;
}

Subscription *mamaInboxImpl_getInboxBridge(Subscription *inbox) { return inbox; }
const char *baseBridgeMamaInboxImpl_getReplySubject(const Subscription *inbox) { return inbox->source; }

int mamaSubscription_getState(Subscription *subscription, int *state) {
  *state = subscription->looks_until_active-- > 0 ? ACTIVATING : ACTIVATED;
  if (subscription->looks_until_active == -1) printf("active %td\n", subscription - subscriptions);
  return 0;
}

int mamaSubscription_getSubscriptionType(const Subscription *subscription, int *type) {
  *type = subscription->type;
  return 0;
}

int mamaSubscription_getWildCardType(void *) { return 2; }

int mamaSubscription_setPossiblyStale(const Subscription *subscription) {
  printf("stale %td\n", subscription - subscriptions);
  return 0;
}

int mamaSubscription_processWildCardMsg(const Subscription *subscription, const Message *message,
                                        const char *topic, void *) {
  flockfile(stdout);
  printf("message %td %s ", subscription - subscriptions,
         message->kind == REQUEST ? message->inbox : "-");
  for (size_t index = 0; index < message->len; index++) printf("%02x", message->bytes[index]);
  printf(" %s\n", topic);
  funlockfile(stdout);
  return 0;
}

int mamaSubscription_processMsg(const Subscription *subscription, const Message *message) {
  return mamaSubscription_processWildCardMsg(subscription, message, "-", NULL);
}

/* The commands. */

static void on_error(const Subscription *subscription, int status, void *, const char *, void *) {
  printf("error %td %d\n", subscription - subscriptions, status);
}

static void on_destroy(const Subscription *subscription, void *) {
  printf("destroyed %td\n", subscription - subscriptions);
}

static void on_dropped(void *, int status, const char *, void *) { printf("dropped %d\n", status); }

static char *word(char **line) {
  char *next = strsep(line, " ");
  return strcmp(next, "-") ? next : NULL;
}

static int number(char **line) { return atoi(strsep(line, " ")); }

static int subscribe(char *line) {
  Subscription *subscription = &subscriptions[number(&line)];
  Queue *queue = &queues[number(&line)];
  const char *kind = word(&line);
  const char *source = word(&line);
  const char *symbol = strcmp(line, "-") ? line : NULL;
  *subscription = (Subscription){.type = strcmp(kind, "group") ? 0 : GROUP, .looks_until_active = 3};
  snprintf(subscription->source, sizeof subscription->source, "%s", source);
  SubscriptionCallbacks callbacks = {.on_error = on_error, .on_destroy = on_destroy};
  int (*create)(void **, const char *, const char *, void *, void *, SubscriptionCallbacks, void *,
                void *) = dlsym(library, strcmp(kind, "wildcard")
                                             ? "tickwellBridgeMamaSubscription_create"
                                             : "tickwellBridgeMamaSubscription_createWildCard");
  return create(&subscription->bridge, source, symbol, &transport, queue, callbacks, subscription, NULL);
}

static void *make_publisher(const char *root, const char *source, const char *symbol) {
  void *publisher = NULL;
  PublisherCallbacks callbacks = {.on_error = on_dropped};
  CALL("MamaPublisher_createByIndex",
       (void **, void *, int, const char *, const char *, const char *, void *), &publisher,
       &transport, 0, symbol, source, root, NULL);
  CALL("MamaPublisher_setUserCallbacks", (void *, void *, void *, void *), publisher, NULL, &callbacks,
       NULL);
  return publisher;
}

static int send(char *line) {
  const char *root = word(&line);
  const char *source = word(&line);
  void *publisher = make_publisher(root, source, word(&line));
  const char *inbox = word(&line);
  Message message = {.bytes = (unsigned char *)line, .len = strlen(line)};
  int status = inbox ? CALL("MamaPublisher_sendFromInboxByIndex", (void *, int, void *, void *),
                            publisher, 0, &subscriptions[atoi(inbox)], &message)
                     : CALL("MamaPublisher_send", (void *, void *), publisher, &message);
  CALL("MamaPublisher_destroy", (void *), publisher);
  return status;
}

static int reply(char *line) {
  void *publisher = make_publisher(NULL, NULL, "replier");
  char *inbox = word(&line);
  Message message = {.bytes = (unsigned char *)line, .len = strlen(line)};
  int status =
      CALL("MamaPublisher_sendReplyToInboxHandle", (void *, void *, void *), publisher, inbox, &message);
  CALL("MamaPublisher_destroy", (void *), publisher);
  return status;
}

static int carry_out(char *line) {
  const char *verb = word(&line);
  if (!strcmp(verb, "subscribe")) return subscribe(line);
  if (!strcmp(verb, "send")) return send(line);
  if (!strcmp(verb, "reply")) return reply(line);
  if (!strcmp(verb, "destroy"))
    return CALL("MamaSubscription_destroy", (void *), subscriptions[number(&line)].bridge);
  queues[number(&line)].is_paused = !strcmp(verb, "pause");
  return 0;
}

/* Dispatches the queues and takes commands, until the input ends. */
static void serve(void) {
  char *line = NULL;
  size_t capacity = 0;
  for (;;) {
    struct pollfd ready[QUEUES + 1] = {[QUEUES] = {.fd = STDIN_FILENO, .events = POLLIN}};
    for (int index = 0; index < QUEUES; index++)
      ready[index] = (struct pollfd){.fd = queues[index].pipe[0],
                                     .events = queues[index].is_paused ? 0 : POLLIN};
    poll(ready, QUEUES + 1, -1);
    for (int index = 0; index < QUEUES; index++) {
      Event event;
      if (ready[index].revents && read(ready[index].fd, &event, sizeof event) == sizeof event)
        event.callback(&queues[index], event.closure);
    }
    if (!ready[QUEUES].revents) continue;
    if (getline(&line, &capacity, stdin) <= 0) break;
    line[strcspn(line, "\n")] = '\0';
    printf("done %d\n", carry_out(line));
  }
  free(line);
}

int main(int, char **arguments) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  properties = arguments + 2;
  library = dlopen(arguments[1], RTLD_NOW | RTLD_GLOBAL);
  if (!library) return fprintf(stderr, "%s\n", dlerror());
  for (int index = 0; index < QUEUES; index++)
    if (pipe(queues[index].pipe)) return 1;
  CALL("_init", (void *), &library);
  int status = CALL("MamaTransport_create", (void **, const char *, void *), &transport, "t", &transport);
  printf("done %d\n", status);
  if (status) return 0;
  serve();
  return CALL("MamaTransport_destroy", (void *), transport) || dlclose(library);
}
