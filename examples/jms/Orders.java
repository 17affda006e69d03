import javax.jms.Connection;
import javax.jms.ConnectionFactory;
import javax.jms.JMSException;
import javax.jms.MapMessage;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TextMessage;
import javax.jms.Topic;
import javax.naming.InitialContext;
import javax.naming.NamingException;

/**
 * Takes an order from a queue and publishes its fill, in one transaction. Nothing here names a
 * broker: the client's jars and jndi.properties do.
 */
public class Orders {
    public static void main(String[] arguments) throws JMSException, NamingException {
        InitialContext names = new InitialContext();
        ConnectionFactory factory = (ConnectionFactory) names.lookup("primaryCF");
        Queue orders = (Queue) names.lookup("orders");
        Topic fills = (Topic) names.lookup("fills");

        try (Connection connection = factory.createConnection()) {
            connection.setClientID("back-office");
            connection.start();
            Session desk = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
            MessageConsumer large = desk.createDurableSubscriber(fills, "large", "size >= 100", false);
            MapMessage order = desk.createMapMessage();
            order.setString("symbol", "IBM");
            order.setInt("size", 300);
            desk.createProducer(orders).send(order);

            Session worker = connection.createSession(true, Session.SESSION_TRANSACTED);
            MapMessage taken = (MapMessage) worker.createConsumer(orders).receive();
            TextMessage fill = worker.createTextMessage("filled " + taken.getString("symbol"));
            fill.setIntProperty("size", taken.getInt("size"));
            MessageProducer publisher = worker.createProducer(fills);
            publisher.send(fill);
            worker.commit();

            System.out.println(((TextMessage) large.receive()).getText());
        }
    }
}
