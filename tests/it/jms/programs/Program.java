import java.lang.reflect.InvocationTargetException;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import javax.jms.Connection;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.apache.qpid.jms.JmsQueue;
import org.apache.qpid.jms.JmsTopic;

/** What the programs share. Usage: Program CLASS METHOD AMQP_PORT NATS_PORT. */
class Program {
    /** Only a failing program waits this many milliseconds. */
    static final int PATIENCE = 120_000;

    static final JmsQueue QUEUE = new JmsQueue("orders");
    static final JmsQueue DEAD = new JmsQueue("dead");
    static final JmsTopic TOPIC = new JmsTopic("news.fx");

    static String url;
    static int natsPort;

    interface Action {
        void run() throws Exception;
    }

    public static void main(String[] arguments) throws ReflectiveOperationException {
        url = "amqp://127.0.0.1:" + arguments[2];
        natsPort = Integer.parseInt(arguments[3]);
        // Exiting ends the connections without a word, as a crash of the program would.
        try {
            Class.forName(arguments[0]).getDeclaredMethod(arguments[1]).invoke(null);
            System.exit(0);
        } catch (InvocationTargetException failure) {
            failure.getCause().printStackTrace();
            System.exit(1);
        }
    }

    /** A started connection. Every send waits until the broker has taken its message. */
    static Connection connect(String... options) throws JMSException {
        String query = "?jms.forceSyncSend=true&" + String.join("&", options);
        Connection connection = new JmsConnectionFactory(url + query).createConnection();
        connection.start();
        return connection;
    }

    static Session session(String... options) throws JMSException {
        return connect(options).createSession();
    }

    static void send(Session session, Destination to, String... texts) throws JMSException {
        try (MessageProducer producer = session.createProducer(to)) {
            for (String text : texts) {
                producer.send(session.createTextMessage(text));
            }
        }
    }

    static Message next(MessageConsumer consumer) throws JMSException {
        return Objects.requireNonNull(consumer.receive(PATIENCE), "no message came");
    }

    /** Checks that these texts come next, and returns the last message. */
    static Message expect(MessageConsumer consumer, String... texts) throws JMSException {
        Message message = null;
        for (String text : texts) {
            message = next(consumer);
            equal(message.getBody(String.class), text);
        }
        return message;
    }

    /** The texts of all that the broker has for the consumer now. */
    static List<String> rest(MessageConsumer consumer) throws JMSException {
        List<String> texts = new ArrayList<>();
        for (Message message; (message = consumer.receiveNoWait()) != null; ) {
            texts.add(message.getBody(String.class));
        }
        return texts;
    }

    static void expectOnly(MessageConsumer consumer, String... texts) throws JMSException {
        expect(consumer, texts);
        equal(rest(consumer), List.of());
    }

    static void equal(Object actual, Object expected) {
        if (!Objects.deepEquals(actual, expected)) {
            throw new AssertionError("got " + actual + ", expected " + expected);
        }
    }

    static void fails(Class<? extends Exception> kind, String cause, Action action) {
        try {
            action.run();
        } catch (Exception failure) {
            if (kind.isInstance(failure) && failure.getMessage().contains(cause)) {
                return;
            }
            throw new AssertionError("expected " + kind + " for " + cause, failure);
        }
        throw new AssertionError("expected " + kind + " for " + cause);
    }
}
