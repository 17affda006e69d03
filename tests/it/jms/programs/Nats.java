import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.net.Socket;

/** Enough of a NATS client to be the other side of a JMS program. Text is ASCII. */
class Nats {
    private final Socket socket = new Socket("127.0.0.1", Program.natsPort);
    private final BufferedReader input =
            new BufferedReader(new InputStreamReader(socket.getInputStream(), ISO_8859_1));

    record Received(String reply, String headers, String payload) {}

    Nats() throws IOException {
        socket.setSoTimeout(Program.PATIENCE);
        write("CONNECT {\"verbose\":false,\"headers\":true}\r\n");
    }

    void subscribe(String subject) throws IOException {
        write("SUB " + subject + " 1\r\nPING\r\n");
        lineStarting("PONG");
    }

    /** `to` is a subject, and perhaps a space and a reply subject. */
    void publish(String to, String header, String payload) throws IOException {
        String block = "NATS/1.0\r\n" + header + "\r\n\r\n";
        int total = block.length() + payload.length();
        write("HPUB " + to + " " + block.length() + " " + total + "\r\n" + block + payload + "\r\n");
    }

    /** The next message that has headers. */
    Received next() throws IOException {
        String[] words = lineStarting("HMSG").split(" ");
        int headerLength = Integer.parseInt(words[words.length - 2]);
        int total = Integer.parseInt(words[words.length - 1]);
        StringBuilder text = new StringBuilder();
        while (text.length() < total) {
            text.append((char) input.read());
        }
        String reply = words.length == 6 ? words[3] : null;
        return new Received(reply, text.substring(0, headerLength), text.substring(headerLength));
    }

    private void write(String text) throws IOException {
        socket.getOutputStream().write(text.getBytes(ISO_8859_1));
    }

    private String lineStarting(String word) throws IOException {
        String line = input.readLine();
        while (!line.startsWith(word)) {
            line = input.readLine();
        }
        return line;
    }
}
