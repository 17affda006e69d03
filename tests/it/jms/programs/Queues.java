import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.stream.IntStream;
import javax.jms.*;

/** Queues, temporary destinations and acknowledgements. */
class Queues extends Program {
    static void each_message_goes_to_one_consumer() throws Exception {
        MessageConsumer first = session().createConsumer(QUEUE);
        MessageConsumer second = session().createConsumer(QUEUE);
        Session session = session();
        MessageConsumer namesake = session.createConsumer(session.createTopic("orders"));
        String[] texts = IntStream.range(100, 200).mapToObj(String::valueOf).toArray(String[]::new);
        send(session, QUEUE, texts);
        List<String> all = new ArrayList<>(rest(first));
        all.addAll(rest(second));
        equal(all.stream().sorted().toList(), List.of(texts));
        expectOnly(namesake);
    }

    static void a_browser_takes_nothing() throws Exception {
        Session session = session();
        Topics.sendSized(session, QUEUE, 1, 2, 3);
        equal(browse(session.createBrowser(QUEUE)), List.of("1", "2", "3"));
        equal(browse(session.createBrowser(QUEUE, "size <> 2")), List.of("1", "3"));
        MessageConsumer consumer = session.createConsumer(QUEUE);
        equal(expect(consumer, "1").getJMSRedelivered(), false);
        expectOnly(consumer, "2", "3");
        equal(browse(session.createBrowser(QUEUE)), List.of());
    }

    private static List<String> browse(QueueBrowser browser) throws JMSException {
        List<String> texts = new ArrayList<>();
        for (var messages = browser.getEnumeration(); messages.hasMoreElements(); ) {
            texts.add(((TextMessage) messages.nextElement()).getText());
        }
        return texts;
    }

    static void temporary_destinations_carry_replies_and_end_with_their_connection() throws Exception {
        Connection asking = connect();
        Session asker = asking.createSession();
        Session server = session();
        MessageConsumer requests = server.createConsumer(QUEUE);
        List<Destination> temporaries = List.of(asker.createTemporaryQueue(), asker.createTemporaryTopic());
        for (Destination answers : temporaries) {
            MessageConsumer consumer = asker.createConsumer(answers);
            Message request = asker.createMessage();
            request.setJMSReplyTo(answers);
            asker.createProducer(QUEUE).send(request);
            Destination replyTo = next(requests).getJMSReplyTo();
            equal(replyTo, answers);
            send(server, replyTo, "done");
            equal(expect(consumer, "done").getJMSDestination(), answers);
        }
        asking.close();
        for (Destination gone : temporaries) {
            fails(InvalidDestinationException.class, "", () -> send(server, gone, "late"));
        }
    }

    static void what_a_client_did_not_acknowledge_comes_again() throws Exception {
        Connection connection = connect();
        Session session = connection.createSession(Session.CLIENT_ACKNOWLEDGE);
        send(session, QUEUE, "1", "2", "3", "4");
        MessageConsumer consumer = session.createConsumer(QUEUE);
        expect(consumer, "1", "2").acknowledge();
        expect(consumer, "3");
        session.close();
        consumer = connection.createSession().createConsumer(QUEUE);
        Message again = expect(consumer, "3");
        equal(again.getJMSRedelivered(), true);
        equal(again.getIntProperty("JMSXDeliveryCount"), 2);
        expectOnly(consumer, "4");
    }

    static void closing_a_consumer_does_not_mark_what_it_only_fetched_ahead() throws Exception {
        Session session = session();
        send(session, QUEUE, "1", "2", "3");
        try (MessageConsumer consumer = session.createConsumer(QUEUE)) {
            expect(consumer, "1");
        }
        equal(expect(session.createConsumer(QUEUE), "2", "3").getJMSRedelivered(), false);
    }

    static void a_message_that_always_fails_ends_in_the_dead_queue() throws Exception {
        MessageConsumer dead = session().createConsumer(DEAD);
        for (Destination destination : List.of(QUEUE, TOPIC)) {
            List<Integer> counts = new CopyOnWriteArrayList<>();
            session().createConsumer(destination).setMessageListener(message -> {
                try {
                    counts.add(message.getIntProperty("JMSXDeliveryCount"));
                } catch (JMSException unreadable) {
                    counts.add(0);
                }
                throw new IllegalArgumentException("cannot be handled");
            });
            send(session(), destination, "poison");
            Message letter = expect(dead, "poison");
            equal(counts, IntStream.rangeClosed(1, 10).boxed().toList());
            String subject = destination == QUEUE ? "$QUEUE.orders" : "news.fx";
            equal(letter.getStringProperty("Tickwell_Dead_Subject"), subject);
        }
    }
}
