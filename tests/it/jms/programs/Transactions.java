import java.util.List;
import javax.jms.*;

/** Local transactions. */
class Transactions extends Program {
    static Session transacted() throws JMSException {
        return connect().createSession(Session.SESSION_TRANSACTED);
    }

    static void sends_wait_for_the_commit() throws Exception {
        Session session = transacted();
        for (Destination destination : List.of(QUEUE, TOPIC)) {
            MessageConsumer consumer = session().createConsumer(destination);
            send(session, destination, "undone");
            session.rollback();
            send(session, destination, "1", "2");
            expectOnly(consumer);
            session.commit();
            expectOnly(consumer, "1", "2");
        }
    }

    static void a_rollback_delivers_again_in_order() throws Exception {
        for (Destination destination : List.of(QUEUE, TOPIC)) {
            Session session = transacted();
            MessageConsumer consumer = session.createConsumer(destination);
            send(session(), destination, "1", "2", "3");
            expect(consumer, "1", "2");
            session.rollback();
            equal(expect(consumer, "1").getIntProperty("JMSXDeliveryCount"), 2);
            equal(expect(consumer, "2").getIntProperty("JMSXDeliveryCount"), 2);
            equal(expect(consumer, "3").getJMSRedelivered(), false);
            session.commit();
            session.rollback();
            expectOnly(consumer);
            session.close();
        }
        expectOnly(session().createConsumer(QUEUE));
    }

    static void a_crash_leaves_no_transaction_half_done() throws Exception {
        send(session(), QUEUE, "1", "2");
        Session session = transacted();
        MessageConsumer consumer = session.createConsumer(QUEUE);
        expect(consumer, "1");
        send(session, session.createQueue("fills"), "filled 1");
        session.commit();
        expect(consumer, "2");
        send(session, session.createQueue("fills"), "filled 2");
    }

    static void a_crash_leaves_no_transaction_half_done_afterwards() throws Exception {
        Session session = session();
        expectOnly(session.createConsumer(QUEUE), "2");
        expectOnly(session.createConsumer(session.createQueue("fills")), "filled 1");
    }

    static void transactions_and_selectors_on_replicated_queues_are_refused() throws Exception {
        fails(JMSException.class, "selector", () -> session().createConsumer(QUEUE, "size > 1"));
        fails(JMSException.class, "transactions", () -> send(transacted(), QUEUE, "refused"));
        send(session(), QUEUE, "kept");
        Session session = transacted();
        MessageConsumer consumer = session.createConsumer(QUEUE);
        expect(consumer, "kept");
        fails(JMSException.class, "transactions", session::commit);
        session.close();
        expectOnly(session().createConsumer(QUEUE), "kept");
    }

    static void a_refused_send_fails_the_commit() throws Exception {
        Session session = transacted();
        MessageProducer producer = session.createProducer(null);
        producer.send(QUEUE, session.createTextMessage("half"));
        Topic forbidden = session.createTopic("$EVENT.x");
        fails(JMSSecurityException.class, "", () -> producer.send(forbidden, session.createMessage()));
        fails(JMSException.class, "rolled back", session::commit);
        producer.send(QUEUE, session.createTextMessage("whole"));
        session.commit();
        expectOnly(session().createConsumer(QUEUE), "whole");
    }
}
