package e2e

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"testing/iotest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// soakClients are net/http, grpc-go and plain sockets.
type soakClients struct {
	s    *soak
	http map[protocol]*client
	// careless has connections of its own: net/http can fail a request for the error of the next one on its connection.
	careless *client
	grpc     *grpc.ClientConn
	tunnels  map[string]string
}

// newClients returns clients that close their connections when ctx ends.
func (s *soak) newClients(ctx context.Context) *soakClients {
	address := s.gateway.address("in")
	overGRPC := must(grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return s.dialTLS(ctx, s.gateway, address, h2) })))(s.t)
	context.AfterFunc(ctx, func() { _ = overGRPC.Close() })
	return &soakClients{
		s:        s,
		http:     map[protocol]*client{h1: s.newClient(ctx, s.gateway, h1), h2: s.newClient(ctx, s.gateway, h2)},
		careless: s.newClient(ctx, s.gateway, h1),
		grpc:     overGRPC,
		tunnels:  map[string]string{soakEcho: s.gateway.address(soakEcho), soakSteady: s.gateway.address(soakSteady)},
	}
}

func (s *soak) newClient(ctx context.Context, p soakProxy, via protocol) *client {
	return &client{t: s.t, base: "https://" + p.address("in"), http: &http.Client{Timeout: patience, Transport: &http.Transport{
		Protocols: protocols(via), DisableCompression: true, MaxIdleConnsPerHost: 8,
		DialTLSContext: func(_ context.Context, _, address string) (net.Conn, error) { return s.dialTLS(ctx, p, address, via) },
	}}}
}

// dialTLS takes the certificate and the bundle of the moment. The connection lasts until ctx ends.
func (s *soak) dialTLS(ctx context.Context, p soakProxy, address string, via protocol) (net.Conn, error) {
	config := s.folder.tlsConfig("client", map[protocol]string{h1: "http/1.1", h2: "h2"}[via])
	config.ServerName = p.process.name
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, "tcp4", address)
	if err == nil {
		context.AfterFunc(ctx, func() { _ = conn.Close() })
	}
	return conn, err
}

func (c *soakClients) flows() []*soakFlow {
	const fewExchanges, streamMessages = 1, 25
	return []*soakFlow{
		{name: "HTTP/1.1 to HTTP/1.1", upstream: soakHTTP1, session: c.request(h1)},
		{name: "HTTP/1.1 to HTTP/2", upstream: soakHTTP2, session: c.request(h1)},
		{name: "HTTP/2 to HTTP/1.1", upstream: soakHTTP1, session: c.request(h2)},
		{name: "HTTP/2 to HTTP/2", upstream: soakHTTP2, session: c.request(h2)},
		{name: "abandoned uploads", upstream: soakHTTP2, session: c.abandonUpload},
		{name: "forged JWTs", session: c.forge(c.s.sign(newKey(c.s.t, "forged"), 0))},
		{name: "gRPC unary", upstream: soakGRPC, session: c.call},
		{name: "gRPC streaming", upstream: soakGRPC, session: c.stream(streamMessages)},
		{name: "short tunnels", upstream: soakEcho, session: c.tunnel(fewExchanges)},
		{name: "long tunnels", upstream: soakEcho, session: c.tunnel(math.MaxInt)},
		{name: "one tunnel for the whole run", upstream: soakSteady, session: c.tunnel(math.MaxInt)},
	}
}

const soakLargestPayload = 1 << 20

var soakNoise = sync.OnceValue(func() []byte {
	noise := make([]byte, 2*soakLargestPayload)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	return noise
})

// payload is mostly small, and now and then larger than any window or buffer on its way. Each starts at another place.
func (f *soakFlow) payload() []byte {
	limit := 2 << 10
	switch draw := f.random.IntN(100); {
	case draw < 2:
		limit = soakLargestPayload
	case draw < 20:
		limit = 80 << 10
	}
	return soakNoise()[f.random.IntN(soakLargestPayload):][:1+f.random.IntN(limit)]
}

// soakCompare lets an echo that failed be short, but never different.
func soakCompare(sent, got []byte, err error) error {
	if !bytes.HasPrefix(sent, got) || err == nil && len(got) != len(sent) {
		return soakInexcusable("sent %d bytes, and got %d that differ (%v)", len(sent), len(got), err)
	}
	return err
}

func (c *soakClients) bearer() string { return *c.s.credentials.bearer.Load() }

func (c *soakClients) request(via protocol) func(*soakFlow) error {
	return func(f *soakFlow) error {
		sent, method, form := f.payload(), http.MethodPost, f.random.IntN(4)
		if form == 0 {
			sent, method = nil, http.MethodGet
		}
		req := c.http[via].request(method, "/"+f.upstream, bytes.NewReader(sent), "Authorization", c.bearer(), soakSumHeader, soakSum(sent))
		if form == 1 {
			req.ContentLength = -1
		}
		before := c.s.sightings.at(f.upstream)
		got, err := c.http[via].try(req.WithContext(f.ctx))
		switch got.status {
		case 0:
			return err
		case http.StatusServiceUnavailable:
			return fmt.Errorf("status 503: %s %v", got.body, got.header)
		case http.StatusOK:
		default:
			return soakInexcusable("status %d: %s", got.status, got.body)
		}
		if err := errors.Join(f.judgeHeaders(got.header, before), soakCompare(sent, []byte(got.body), err)); err != nil {
			return err
		}
		f.exchanged(len(sent))
		return nil
	}
}

// abandonUpload breaks off a body of undeclared length, which must not reach the upstream as a whole one.
func (c *soakClients) abandonUpload(f *soakFlow) error {
	via, gaveUp := c.http[h2], errors.New("the client gave up")
	if f.random.IntN(4) == 0 {
		via = c.careless
	}
	body := io.MultiReader(bytes.NewReader(f.payload()), iotest.ErrReader(gaveUp))
	req := via.request(http.MethodPost, "/"+f.upstream, body, "Authorization", c.bearer())
	if got, _ := via.try(req.WithContext(f.ctx)); got.status == http.StatusOK {
		return soakInexcusable("half of an upload was accepted")
	}
	f.exchanged(0)
	return nil
}

func (c *soakClients) forge(bearer string) func(*soakFlow) error {
	return func(f *soakFlow) error {
		req := c.http[h2].request(http.MethodGet, "/"+soakHTTP1, nil, "Authorization", bearer)
		got, err := c.http[h2].try(req.WithContext(f.ctx))
		if err != nil || got.status != http.StatusUnauthorized {
			return soakInexcusable("status %d, and not 401: %v", got.status, err)
		}
		c.s.wantNoSecret("a refusal", fmt.Sprint(got.header, got.body))
		f.exchanged(0)
		return nil
	}
}

// soakCallError leaves excusable only the codes of a lost connection and of a reset stream.
func soakCallError(err error) error {
	if code := status.Code(err); code == codes.Unavailable || code == codes.Internal {
		return err
	}
	return soakInexcusable("%v", err)
}

func (c *soakClients) call(f *soakFlow) error {
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(f.ctx, "authorization", c.bearer()), patience)
	defer cancel()
	sent, before := f.payload(), c.s.sightings.at(f.upstream)
	var headers metadata.MD
	resp, err := testpb.NewTestServiceClient(c.grpc).UnaryCall(ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: sent}}, grpc.Header(&headers))
	if err != nil {
		return soakCallError(err)
	}
	if err := errors.Join(f.judgeHeaders(headers, before), soakCompare(sent, resp.GetPayload().GetBody(), nil)); err != nil {
		return err
	}
	f.exchanged(len(sent))
	return nil
}

func (c *soakClients) stream(messages int) func(*soakFlow) error {
	return func(f *soakFlow) error {
		ctx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(f.ctx, "authorization", c.bearer()))
		defer cancel()
		before := c.s.sightings.at(f.upstream)
		stream, err := testpb.NewTestServiceClient(c.grpc).FullDuplexCall(ctx)
		if err != nil {
			return soakCallError(err)
		}
		for range messages {
			sent := f.payload()
			// Recv says why a Send failed.
			_ = stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: sent}})
			resp, err := stream.Recv()
			if err != nil {
				return soakCallError(err)
			}
			if err := soakCompare(sent, resp.GetPayload().GetBody(), nil); err != nil {
				return err
			}
			if !f.exchanged(len(sent)) {
				break
			}
		}
		_ = stream.CloseSend()
		if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
			return soakCallError(err)
		}
		headers, _ := stream.Header()
		return f.judgeHeaders(headers, before)
	}
}

func (c *soakClients) tunnel(exchanges int) func(*soakFlow) error {
	return func(f *soakFlow) error {
		conn, err := net.Dial("tcp4", c.tunnels[f.upstream])
		if err != nil {
			return err
		}
		var writing sync.WaitGroup
		defer writing.Wait()
		defer conn.Close()
		defer context.AfterFunc(f.ctx, func() { _ = conn.Close() })()
		for range exchanges {
			sent := f.payload()
			// The read fails if the write does.
			writing.Go(func() { _, _ = conn.Write(sent) })
			got := make([]byte, len(sent))
			n, err := io.ReadFull(conn, got)
			if err := soakCompare(sent, got[:n], err); err != nil {
				return err
			}
			if writing.Wait(); !f.exchanged(len(sent)) {
				break
			}
		}
		_ = conn.(*net.TCPConn).CloseWrite()
		rest, err := io.ReadAll(conn)
		return soakCompare(nil, rest, err)
	}
}
