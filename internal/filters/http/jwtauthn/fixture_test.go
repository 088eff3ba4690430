package jwtauthn

import (
	"crypto"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	jwtv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/jwt_authn/v3"
	"github.com/go-jose/go-jose/v4"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/fetch/fetchtest"
	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/accesslog"
	"github.com/sendling/sendling/internal/telemetry/stats"
	"github.com/sendling/sendling/internal/warmup"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// signer signs with go-jose, which shares no code with the filter's verifier.
type signer struct {
	alg, kid string
	// key is a crypto.Signer, or an HMAC secret.
	key crypto.PrivateKey
}

func newSigner(kid string) signer {
	return signer{"HS256", kid, []byte(rand.Text() + rand.Text() + rand.Text())}
}

func (s signer) sign(payload string) string { return s.signWith(nil, payload) }

func (s signer) signWith(opts *jose.SignerOptions, payload string) string {
	if opts == nil {
		opts = new(jose.SignerOptions)
	}
	if s.kid != "" {
		opts = opts.WithHeader("kid", s.kid)
	}
	key := jose.SigningKey{Algorithm: jose.SignatureAlgorithm(s.alg), Key: s.key}
	return must(must(must(jose.NewSigner(key, opts)).Sign([]byte(payload))).CompactSerialize())
}

func keySet(signers ...signer) string {
	keys := []string{`{"kty":"of-the-future"}`}
	for _, s := range signers {
		jwk := jose.JSONWebKey{Key: s.key, KeyID: s.kid}
		if private, ok := s.key.(crypto.Signer); ok {
			jwk.Key = private.Public()
		}
		keys = append(keys, string(must(jwk.MarshalJSON())))
	}
	return `{"keys":[` + strings.Join(keys, ",") + `]}`
}

func localKeys(signers ...signer) string {
	return " local_jwks{inline_string:" + strconv.Quote(keySet(signers...)) + "} "
}

const remoteKeys = ` remote_jwks{http_uri{uri:"https://idp.test/keys" cluster:"idp" timeout{seconds:1}}} `

func providerNamed(name, fields string) string {
	return fmt.Sprintf("providers{key:%q value{%s}} ", name, fields)
}

func requires(requirement string) string {
	return `rules{match{prefix:"/"} requires{` + requirement + `}} `
}

// oneProvider requires a provider on every path.
func oneProvider(fields string) string {
	return providerNamed("p", fields) + requires(`provider_name:"p"`)
}

func encode(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }

type gateway struct {
	testing.TB
	filter   *filter
	resource *compile.Resource
	stats    stats.Store
}

func compileGateway(t testing.TB, config string, idp message.HandlerFunc) *gateway {
	g, clusters := &gateway{TB: t, resource: compiletest.NewResource(t)}, fetchtest.Clusters{"idp": idp}
	keys := jwks.NewCache(jwks.Options{Log: slog.New(slog.DiscardHandler), Clusters: clusters, StalenessLimit: time.Hour})
	t.Cleanup(keys.Close)
	g.resource.Scope().OnStart(func() error { keys.Start(); return nil })
	services := &extension.Services{KeySets: keys, LogSinks: accesslog.NewSinks(nil, nil, nil, g.stats.Root())}
	ctx := extension.Context{Scope: g.resource.Scope(), Services: services, Stats: g.stats.Root(), FilterName: "jwt"}
	g.filter = compileFilter(ctx, compiletest.Parse(t, &jwtv3.JwtAuthentication{}, config)).(*filter)
	return g
}

func start(t testing.TB, config string) *gateway { return startWithIssuer(t, config, nil) }

func startWithIssuer(t testing.TB, config string, idp message.HandlerFunc) *gateway {
	t.Helper()
	g := compileGateway(t, config, idp)
	compiletest.Start(t, g.resource)
	if err := warmup.Wait(t.Context(), g.resource.Gates(), false); err != nil {
		t.Fatal(err)
	}
	return g
}

// get takes headers as "name: value".
func get(path string, headers ...string) *message.Request {
	req := &message.Request{Method: "GET", Scheme: "https", Authority: "api.test", Path: path, Info: new(message.Info)}
	for _, line := range headers {
		name, value, _ := strings.Cut(line, ": ")
		req.Header.Add(name, value)
	}
	return req
}

func bearer(token string) string { return "authorization: Bearer " + token }

func upstream(*message.Request) (*message.Response, error) { return message.NewResponse(200), nil }

type answer struct {
	status          int
	body, challenge string
}

func (g *gateway) send(req *message.Request) answer {
	resp := must(g.filter.RoundTrip(req, message.HandlerFunc(upstream)))
	defer resp.Close()
	return answer{resp.Status, string(must(message.ReadAll(resp.Body, 1<<10))), resp.Header.Get("www-authenticate")}
}

const passes = ""

// want checks the body that refuses req, or that it passes, and returns req as it then is.
func (g *gateway) want(body string, req *message.Request) *message.Request {
	g.Helper()
	if got := g.send(req); got.body != body || (got.status == 200) != (body == passes) {
		g.Errorf("answer = %d %q, want %q", got.status, got.body, body)
	}
	return req
}

func (g *gateway) wantCount(name string, want uint64) {
	g.Helper()
	if got := g.stats.Root().Counter("jwt_authn." + name).Value(); got != want {
		g.Errorf("%s = %d, want %d", name, got, want)
	}
}

func wantHeaders(t *testing.T, req *message.Request, want ...string) {
	t.Helper()
	var got []string
	for _, field := range req.Header.Fields() {
		got = append(got, field.Name+": "+field.Value)
	}
	if !slices.Equal(got, want) {
		t.Errorf("headers = %q, want %q", got, want)
	}
}

type fakeRoute struct {
	name   string
	config message.FilterConfig
	off    bool
}

func (r *fakeRoute) Name() string                        { return r.name }
func (*fakeRoute) Metadata() map[string]*structpb.Struct { return nil }
func (*fakeRoute) VirtualHostName() string               { return "" }
func (r *fakeRoute) FilterDisabled(string) (bool, bool)  { return r.off, r.off }

func (r *fakeRoute) FilterConfig(filter string) message.FilterConfig {
	if filter != "jwt" {
		return nil
	}
	return r.config
}

func onRoute(t *testing.T, config string, req *message.Request) *message.Request {
	req.Info.Route = &fakeRoute{config: compileRouteConfig(extension.Context{}, compiletest.Parse(t, &jwtv3.PerRouteConfig{}, config))}
	return req
}

// routeByUser names each route after the x-user header.
type routeByUser struct{}

func (routeByUser) Match(req *message.Request) message.Route {
	return &fakeRoute{name: req.Header.Get("x-user")}
}
