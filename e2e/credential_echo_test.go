package e2e

import (
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	grpcgzip "google.golang.org/grpc/encoding/gzip"
	testpb "google.golang.org/grpc/interop/grpc_testing"
)

const inAPIKey = "header: {name: x-api-key}"

func blanked(text string) string { return strings.Repeat("x", len(text)) }

func wantRefusalSaying(t *testing.T, got reply, status int, part string) {
	t.Helper()
	if got.status != status || !strings.Contains(got.body, part) {
		t.Errorf("reply = %d %q, want %d with %q", got.status, got.body, status, part)
	}
}

func TestAnEchoedCredentialDoesNotComeBack(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		secret := newSecret()
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			key := r.Header.Get("X-Api-Key")
			w.Header().Set("X-Echo", key)
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Set("X-"+key, "name")
			w.Header().Set("Trailer", "X-Last")
			// Each byte is a write of its own.
			for _, c := range []byte("key: " + key + " " + base64.StdEncoding.EncodeToString([]byte(key))) {
				_, _ = w.Write([]byte{c})
				w.(http.Flusher).Flush()
			}
			w.Header().Set("X-Last", key)
		})
		api, in := u.cluster(up), listener{manager: "proxy_100_continue: true, http_protocol_options: {enable_trailers: true}"}
		if up == h1 {
			api.protocolOptions = "enable_trailers: true"
		}
		in.filters = []string{ownInjector("secret: {name: key}", inAPIKey)}
		p := startProxy(t, bootstrap{listeners: []listener{in}, clusters: []cluster{api}, secrets: []string{staticToken("key", inline(secret))}}.String())

		var hint string
		c := p.client(down)
		got := c.do(c.request("GET", "/", nil).WithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			Got1xxResponse: func(_ int, header textproto.MIMEHeader) error { hint = header.Get("X-Echo"); return nil },
		})))
		wantEqual(t, "what the upstream got", u.last(t).Header.Get("X-Api-Key"), secret)
		wantEqual(t, "1xx header", hint, blanked(secret))
		wantEqual(t, "header", got.header.Get("X-Echo"), blanked(secret))
		wantEqual(t, "header named after it", got.header.Get("X-"+blanked(secret)), "name")
		wantEqual(t, "trailer", got.trailer.Get("X-Last"), blanked(secret))
		encoded, decided := base64.StdEncoding.EncodeToString([]byte(secret)), len(secret)*8/6
		got.want(t, 200, "key: "+blanked(secret)+" "+blanked(encoded[:decided])+encoded[decided:])
		wantEqual(t, "scrubbed", p.stat("http.in.credential_injector.scrubbed"), 6)
		p.waitLog("echoed a secret", "key")
	})
}

func TestACompressedEventStreamIsScrubbedEventByEvent(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		secret, read := newSecret(), make(chan struct{}, 3)
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			zipped := gzip.NewWriter(w)
			defer zipped.Close()
			for i := range cap(read) {
				_, _ = fmt.Fprintf(zipped, "data: %d %s\n\n", i, r.Header.Get("X-Api-Key"))
				_ = zipped.Flush()
				w.(http.Flusher).Flush()
				select {
				case <-read:
				case <-r.Context().Done():
				}
			}
		})
		c := startInjecting(t, u, up, secret, inAPIKey).client(down)
		resp := must(c.http.Do(c.request("GET", "/", nil, "Accept-Encoding", "compress, gzip")))(t)
		defer resp.Body.Close()
		wantEqual(t, "codings offered", u.last(t).Header.Get("Accept-Encoding"), "gzip")
		wantEqual(t, "coding", resp.Header.Get("Content-Encoding"), "")
		for i := range cap(read) {
			want := fmt.Sprintf("data: %d %s\n\n", i, blanked(secret))
			event := make([]byte, len(want))
			must(io.ReadFull(resp.Body, event))(t)
			wantEqual(t, "event", string(event), want)
			read <- struct{}{}
		}
		wantEqual(t, "the rest", string(must(io.ReadAll(resp.Body))(t)), "")
	})
}

func TestAnUnreadableReplyNeedsAllowEcho(t *testing.T) {
	t.Parallel()
	secret := newSecret()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Encoding", "compress")
		_, _ = io.WriteString(w, r.Header.Get("X-Api-Key"))
	})
	p := startInjecting(t, u, h1, secret, inAPIKey)
	wantRefusalSaying(t, p.client(h1).get("/"), 502, "Content-Encoding is not one of")
	wantEqual(t, "unreadable", p.stat("cluster.up.credential_injector.unreadable"), 1)
	startInjecting(t, u, h1, secret, inAPIKey, "allow_echo: true").client(h1).get("/").want(t, 200, secret)
}

func TestThePreviousSecretIsScrubbedToo(t *testing.T) {
	t.Parallel()
	first, second, sds := newSecret(), newSecret(), startSDS(t)
	u := startUpstream(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, first, " ", second) })
	sds.pushToken("key", first)
	c := startProxy(t, gateway(listener{filters: []string{ownInjector("secret: "+fromSDS("key"), "placeholder: {text: HERE, header: x-api-key}")}},
		u.cluster(h1), sds.cluster())).client(h1)
	c.get("/", "X-Api-Key", "HERE").want(t, 200, blanked(first)+" "+second)
	sds.pushToken("key", second)
	// These requests carry no credential.
	eventually(t, "both are blanked", func() bool { return c.get("/").body == blanked(first)+" "+blanked(second) })
}

func TestAWebSocketIsScrubbed(t *testing.T) {
	t.Parallel()
	secret := newSecret()
	u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{CompressionMode: websocket.CompressionContextTakeover})
		if err != nil {
			return
		}
		key := r.Header.Get("X-Api-Key")
		_ = conn.Write(r.Context(), websocket.MessageText, []byte(strings.Repeat(key, 2000)))
		if fragments, err := conn.Writer(r.Context(), websocket.MessageText); err == nil {
			_, _ = io.WriteString(fragments, "<"+key[:10])
			_, _ = io.WriteString(fragments, key[10:]+">")
			_ = fragments.Close()
		}
		_ = conn.Close(websocket.StatusPolicyViolation, key)
	})
	p := startInjecting(t, u, h1, secret, inAPIKey)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	conn, _, err := websocket.Dial(ctx, "ws://"+p.address("in"), &websocket.DialOptions{CompressionMode: websocket.CompressionContextTakeover})
	must(conn, err)(t).SetReadLimit(-1)
	for _, want := range []string{strings.Repeat(blanked(secret), 2000), "<" + blanked(secret) + ">"} {
		if _, got, err := conn.Read(ctx); err != nil || string(got) != want {
			t.Fatalf("read %.80q, %v", got, err)
		}
	}
	if _, _, err := conn.Read(ctx); websocket.CloseStatus(err) != websocket.StatusPolicyViolation || !strings.Contains(err.Error(), blanked(secret)) {
		t.Errorf("closed with %v", err)
	}
}

func TestGRPCMessagesAreScrubbedOneByOne(t *testing.T) {
	t.Parallel()
	secret, server, socket := newSecret(), grpc.NewServer(), must(net.Listen("tcp", "127.0.0.1:0"))(t)
	testpb.RegisterTestServiceServer(server, echoService{token: "Bearer " + secret})
	serveGRPC(server, socket)
	t.Cleanup(server.Stop)
	p := startProxy(t, bootstrap{
		listeners: []listener{{}},
		clusters:  []cluster{{endpoints: []string{socket.Addr().String()}, protocol: h2, filters: []string{ownInjector("secret: {name: key}")}}},
		secrets:   []string{staticToken("key", inline(secret))},
	}.String())
	conn := must(grpc.NewClient("passthrough:///"+p.address("in"), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()))(t)
	t.Cleanup(func() { _ = conn.Close() })
	service := testpb.NewTestServiceClient(conn)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()

	stream := must(service.FullDuplexCall(ctx))(t)
	for sent, want := range map[string]string{secret: blanked(secret), secret[:5]: secret[:5]} {
		if err := stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: []byte(sent)}}); err != nil {
			t.Fatal(err)
		}
		wantEqual(t, "message", string(must(stream.Recv())(t).GetPayload().GetBody()), want)
	}
	_, err := service.UnaryCall(ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: []byte(secret)}}, grpc.UseCompressor(grpcgzip.Name))
	if err == nil || !strings.Contains(err.Error(), "gRPC messages are compressed") {
		t.Errorf("a compressed call ended with %v", err)
	}
}
