import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import javax.jms.*;

/** What a message holds when it arrives. */
class Messages extends Program {
    static final List<Object> PROPERTIES =
            List.of(true, (byte) -1, (short) 2, 3, 1L << 60, 1.1f, 100.0, "two\r\nlines \u20ac");

    static void all_six_types_arrive_as_sent() throws Exception {
        List<Object> values = new ArrayList<>(PROPERTIES);
        values.addAll(List.of('c', Double.NaN, -0.0f, new byte[] {0, -1}));
        values.add(null);
        Session session = session("jms.deserializationPolicy.allowList=java");
        for (Destination destination : List.of(TOPIC, QUEUE)) {
            MessageConsumer consumer = session.createConsumer(destination);
            MessageProducer producer = session.createProducer(destination);
            BytesMessage bytes = session.createBytesMessage();
            bytes.writeBytes("{}".getBytes());
            MapMessage map = session.createMapMessage();
            StreamMessage stream = session.createStreamMessage();
            for (int place = 0; place < values.size(); place++) {
                map.setObject("key" + place, values.get(place));
                stream.writeObject(values.get(place));
            }
            Message object = session.createObjectMessage(new ArrayList<>(List.of(1, 2)));
            for (String text : new String[] {"\u20ac5", "", null}) {
                producer.send(session.createTextMessage(text));
                equal(((TextMessage) next(consumer)).getText(), text);
            }
            for (Message message : List.of(session.createMessage(), bytes, object, map, stream)) {
                producer.send(message);
            }
            equal(next(consumer).getClass().getSimpleName(), "JmsMessage");
            equal(((BytesMessage) next(consumer)).getBody(byte[].class), "{}".getBytes());
            equal(((ObjectMessage) next(consumer)).getObject(), List.of(1, 2));
            map = (MapMessage) next(consumer);
            stream = (StreamMessage) next(consumer);
            for (int place = 0; place < values.size(); place++) {
                equal(map.getObject("key" + place), values.get(place));
                equal(stream.readObject(), values.get(place));
            }
        }
    }

    static void header_fields_and_typed_properties_arrive_as_sent() throws Exception {
        Session session = session();
        for (Destination destination : List.of(TOPIC, QUEUE)) {
            MessageConsumer consumer = session.createConsumer(destination);
            Message sent = session.createMessage();
            sent.setJMSType("order");
            sent.setJMSCorrelationID("abc");
            sent.setJMSReplyTo(session.createQueue("answers"));
            sent.setStringProperty("JMSXGroupID", "desk");
            for (int place = 0; place < PROPERTIES.size(); place++) {
                sent.setObjectProperty("p" + place, PROPERTIES.get(place));
            }
            session.createProducer(null).send(destination, sent, DeliveryMode.PERSISTENT, 7, 3_600_000);
            Message got = next(consumer);
            equal(fields(got), fields(sent));
            equal(got.getJMSRedelivered(), false);
        }
    }

    private static Map<String, Object> fields(Message message) throws JMSException {
        Map<String, Object> fields = new LinkedHashMap<>();
        for (var names = message.getPropertyNames(); names.hasMoreElements(); ) {
            String name = (String) names.nextElement();
            fields.put(name, message.getObjectProperty(name));
        }
        fields.put("ids", List.of(message.getJMSMessageID(), message.getJMSCorrelationID()));
        fields.put("places", List.of(message.getJMSDestination(), message.getJMSReplyTo()));
        fields.put("times", List.of(message.getJMSTimestamp(), message.getJMSExpiration()));
        fields.put("mode", List.of(message.getJMSDeliveryMode(), message.getJMSPriority()));
        fields.put("type", message.getJMSType());
        return fields;
    }

    static void json_from_nats_is_text_and_can_be_answered() throws Exception {
        Session session = session();
        MessageConsumer consumer = session.createConsumer(session.createTopic("news.#"), "Desk_Id = '7'");
        Nats nats = new Nats();
        nats.subscribe("_INBOX.1");
        nats.publish("news.fx.eur", "Desk-Id: 8", "{}");
        nats.publish("news.fx.eur", "Desk-Id: 7", "raw");
        nats.publish("news.fx.eur _INBOX.1", "Desk-Id: 7", "{\"a\":1}");
        equal(((BytesMessage) next(consumer)).getBodyLength(), 3L);
        TextMessage request = (TextMessage) next(consumer);
        equal(request.getText(), "{\"a\":1}");
        equal(request.getObjectProperty("Desk_Id"), "7");
        equal(request.getJMSDestination(), session.createTopic("news.fx.eur"));
        send(session, request.getJMSReplyTo(), "done");
        equal(nats.next().payload(), "done");
    }

    static void a_map_message_is_market_data() throws Exception {
        Session session = session();
        Nats nats = new Nats();
        nats.subscribe("md.IBM");
        MessageProducer producer = session.createProducer(session.createTopic("md.IBM"));
        MapMessage image = session.createMapMessage();
        image.setString("MdMsgType", "INITIAL");
        image.setDouble("wBidPrice", 1.5);
        image.setIntProperty("desk", 7);
        producer.send(image);
        Nats.Received heard = nats.next();
        equal(heard.payload(), "{\"MdMsgType\":\"INITIAL\",\"wBidPrice\":1.5}");
        equal(heard.headers().contains("\r\ndesk: 7\r\n"), true);
        MapMessage quote = session.createMapMessage();
        quote.setString("MdMsgType", "QUOTE");
        quote.setInt("wBidSize", 300);
        producer.send(quote);

        String merged = "{\"MdMsgType\":\"INITIAL\",\"wBidPrice\":1.5,\"wBidSize\":300}";
        MessageConsumer joiner = session.createConsumer(session.createTopic("$SUB.image.md.#"));
        equal(next(joiner).getJMSDestination(), session.createTopic("$SUB.event"));
        equal(expect(joiner, merged).getStringProperty("Tickwell_Cache"), "ok");
        Queue answers = session.createTemporaryQueue();
        MessageConsumer asker = session.createConsumer(answers);
        Message request = session.createMessage();
        request.setJMSReplyTo(answers);
        session.createProducer(session.createTopic("$GET.md.IBM")).send(request);
        equal(expect(asker, merged).getJMSCorrelationID(), request.getJMSMessageID());
    }

    static void a_priority_reorders_nothing_and_an_expired_message_stays_away() throws Exception {
        // The client would drop an expired message by itself.
        Session session = session("jms.localMessageExpiry=false");
        MessageProducer producer = session.createProducer(QUEUE);
        producer.send(session.createTextMessage("low"), DeliveryMode.PERSISTENT, 0, 0);
        Message brief = session.createTextMessage("brief");
        producer.send(brief, DeliveryMode.PERSISTENT, 4, 1);
        producer.send(session.createTextMessage("high"), DeliveryMode.NON_PERSISTENT, 9, 3_600_000);
        long surelyExpired = System.currentTimeMillis() + 100;
        while (System.currentTimeMillis() < surelyExpired) {
            Thread.sleep(10);
        }
        expectOnly(session.createConsumer(QUEUE), "low", "high");
    }

    static void what_is_not_honoured_is_refused() throws Exception {
        Session session = session();
        MessageProducer producer = session.createProducer(QUEUE);
        producer.setDeliveryDelay(1000);
        fails(JMSException.class, "delay", () -> producer.send(session.createMessage()));
        for (Destination bad : List.of(session.createTopic("a b"), session.createQueue("a.*"))) {
            fails(InvalidDestinationException.class, "", () -> session.createProducer(bad));
            fails(InvalidDestinationException.class, "", () -> session.createConsumer(bad));
        }
        fails(JMSSecurityException.class, "", () -> send(session, session.createTopic("$EVENT.x")));
        Session unchecked = session("jms.validateSelector=false");
        fails(JMSException.class, "selector", () -> unchecked.createConsumer(TOPIC, "a = = 1"));
    }

    static void rights_hold_for_topics_and_queues() throws Exception {
        String password = "jms.password=" + System.getenv("TEST_PASSWORD");
        fails(JMSSecurityException.class, "", () -> connect("jms.username=desk", "jms.password=no"));
        Session desk = session("jms.username=desk", password);
        for (Destination forbidden : List.of(TOPIC, QUEUE)) {
            fails(JMSSecurityException.class, "", () -> desk.createProducer(forbidden));
            fails(JMSSecurityException.class, "", () -> desk.createConsumer(forbidden));
        }
        MessageConsumer consumer = desk.createConsumer(desk.createTopic("TEST.IBM"));
        send(session("jms.username=feed", password), desk.createTopic("TEST.IBM"), "allowed");
        expectOnly(consumer, "allowed");
    }
}
