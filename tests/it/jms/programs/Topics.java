import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;
import javax.jms.*;

/** Who gets a topic's messages. */
class Topics extends Program {
    static void sendSized(Session session, Destination to, int... sizes) throws JMSException {
        for (int size : sizes) {
            Message message = session.createTextMessage(String.valueOf(size));
            message.setIntProperty("size", size);
            session.createProducer(to).send(message);
        }
    }

    static void selectors_choose_on_topics_durables_and_queues() throws Exception {
        Session session = session("jms.clientID=desk");
        String selector = "size / 2 = 3 AND JMSPriority = 4";
        MessageConsumer plain = session.createConsumer(TOPIC, selector);
        session.createDurableConsumer(TOPIC, "large", selector, false).close();
        sendSized(session, TOPIC, 5, 6, 7, 8);
        sendSized(session, QUEUE, 5, 6, 7, 8);
        expectOnly(plain, "6", "7");
        expectOnly(session.createDurableConsumer(TOPIC, "large", selector, false), "6", "7");
        expectOnly(session.createConsumer(QUEUE, selector), "6", "7");
        expectOnly(session.createConsumer(QUEUE), "5", "8");
    }

    static void no_local_leaves_out_the_connections_own_messages() throws Exception {
        Session session = session("jms.clientID=desk");
        MessageConsumer plain = session.createConsumer(TOPIC, null, true);
        MessageConsumer echoing = session.createConsumer(TOPIC);
        session.createDurableConsumer(TOPIC, "others", null, true).close();
        send(session, TOPIC, "own");
        send(session(), TOPIC, "other");
        expectOnly(plain, "other");
        expectOnly(echoing, "own", "other");
        expectOnly(session.createDurableConsumer(TOPIC, "others", null, true), "other");
    }

    static void a_durable_keeps_messages_across_a_crash() throws Exception {
        Connection connection = connect("jms.clientID=desk");
        Session session = connection.createSession();
        MessageConsumer consumer = session.createDurableConsumer(TOPIC, "all the.news", "size > 0", false);
        sendSized(session, TOPIC, 1);
        expect(consumer, "1");
        session.close();
        sendSized(connection.createSession(), TOPIC, 2, 0, 3);
    }

    static void a_durable_keeps_messages_across_a_crash_afterwards() throws Exception {
        Session other = session("jms.clientID=other");
        expectOnly(other.createDurableConsumer(TOPIC, "all the.news", "size > 0", false));
        Session session = session("jms.clientID=desk");
        MessageConsumer consumer = session.createDurableConsumer(TOPIC, "all the.news", "size > 0", false);
        equal(expect(consumer, "2").getObjectProperty("size"), 2);
        expectOnly(consumer, "3");
    }

    static void unsubscribing_or_another_selector_starts_a_durable_afresh() throws Exception {
        Session session = session("jms.clientID=desk");
        session.createDurableConsumer(TOPIC, "news").close();
        sendSized(session, TOPIC, 1);
        session.unsubscribe("news");
        fails(InvalidDestinationException.class, "", () -> session.unsubscribe("news"));
        try (MessageConsumer consumer = session.createDurableConsumer(TOPIC, "news")) {
            expectOnly(consumer);
        }
        sendSized(session, TOPIC, 2);
        MessageConsumer consumer = session.createDurableConsumer(TOPIC, "news", "size > 1", false);
        sendSized(session, TOPIC, 1, 3);
        expectOnly(consumer, "3");
    }

    static void a_shared_subscription_gives_each_message_to_one_and_ends_with_the_last() throws Exception {
        Session session = session();
        MessageConsumer first = session.createSharedConsumer(TOPIC, "workers");
        MessageConsumer second = session().createSharedConsumer(TOPIC, "workers");
        MessageConsumer apart = session("jms.clientID=desk").createSharedConsumer(TOPIC, "workers");
        fails(JMSException.class, "", () -> session().createSharedConsumer(TOPIC, "workers", "a = 1"));
        send(session, TOPIC, "1", "2", "3", "4");
        List<String> all = new ArrayList<>(rest(first));
        all.addAll(rest(second));
        equal(all.stream().sorted().toList(), List.of("1", "2", "3", "4"));
        expectOnly(apart, "1", "2", "3", "4");
        send(session, TOPIC, "5", "6");
        first.close();
        equal(rest(second).stream().sorted().toList(), List.of("5", "6"));
        second.close();
        send(session, TOPIC, "7");
        expectOnly(session.createSharedConsumer(TOPIC, "workers"));
    }

    static void a_shared_durable_waits_for_its_members() throws Exception {
        Session session = session();
        session.createSharedDurableConsumer(TOPIC, "workers").close();
        send(session, TOPIC, "1", "2");
        String noPrefetch = "jms.prefetchPolicy.all=0";
        MessageConsumer first = session(noPrefetch).createSharedDurableConsumer(TOPIC, "workers");
        MessageConsumer second = session(noPrefetch).createSharedDurableConsumer(TOPIC, "workers");
        expect(first, "1");
        expectOnly(second, "2");
        fails(JMSException.class, "", () -> session.unsubscribe("workers"));
        first.close();
        second.close();
        send(session, TOPIC, "3");
        session.unsubscribe("workers");
        expectOnly(session.createSharedDurableConsumer(TOPIC, "workers"));
    }

    static void a_client_id_is_one_connections() throws Exception {
        Connection first = connect("jms.clientID=desk");
        fails(InvalidClientIDException.class, "desk", () -> connect("jms.clientID=desk"));
        first.close();
        equal(connect("jms.clientID=desk").getClientID(), "desk");
    }

    static void a_slow_consumer_gets_everything_from_its_disk_queue() throws Exception {
        MessageConsumer slow = session("jms.prefetchPolicy.all=10").createConsumer(TOPIC);
        String[] texts = IntStream.range(0, 500).mapToObj(n -> "%0500d".formatted(n)).toArray(String[]::new);
        send(session(), TOPIC, texts);
        equal(rest(slow), List.of(texts));
    }

    static void dups_ok_acknowledges_in_batches() throws Exception {
        Connection connection = connect();
        Topic batched = new org.apache.qpid.jms.JmsTopic("$SUB.durable=lazy,ack=dups_ok.news.fx");
        Session session = connection.createSession(Session.DUPS_OK_ACKNOWLEDGE);
        session.createConsumer(batched).close();
        send(session, TOPIC, "1", "2", "3", "4", "5", "6");
        try (MessageConsumer consumer = session.createConsumer(batched)) {
            next(consumer);
            expect(consumer, "1", "2", "3", "4");
        }
        MessageConsumer consumer = session.createConsumer(batched);
        next(consumer);
        expectOnly(consumer, "4", "5", "6");
    }
}
