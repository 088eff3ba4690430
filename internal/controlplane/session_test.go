package controlplane

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/compile/compiletest"
	"github.com/sendling/sendling/internal/message"
)

const (
	viaCluster = `envoy_grpc {cluster_name: "xds"}`
	// patient draws its waits from ten years, so none is short by chance.
	patient = `envoy_grpc {cluster_name: "xds" retry_policy {retry_back_off {base_interval {seconds: 315360000}}}}`
)

var (
	errDown   = status.Error(codes.Unavailable, "connection refused")
	errDenied = status.Error(codes.Unauthenticated, "no")
)

// timeRetry returns how long the session waited.
func timeRetry(t *testing.T, s *Session, err error) time.Duration {
	t.Helper()
	start := time.Now()
	if err := s.Retry(t.Context(), err); err != nil {
		t.Fatal(err)
	}
	return time.Since(start)
}

func fail(t *testing.T, s *Session, err error) time.Duration {
	t.Helper()
	s.Begin()
	return timeRetry(t, s, err)
}

func TestBackOffGrowsUntilAnAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		s := f.session(f.service(viaCluster))
		var longest time.Duration
		for n := range 100 {
			waited := fail(t, s, errDown)
			if bound := min(500*time.Millisecond<<min(n, 10), 30*time.Second); waited >= bound {
				t.Errorf("wait %d took %v, want less than %v", n, waited, bound)
			}
			longest = max(longest, waited)
		}
		if longest < 16*time.Second {
			t.Errorf("the longest wait was %v", longest)
		}
		s.Begin()
		s.Answered()
		if waited := timeRetry(t, s, io.EOF); waited >= 500*time.Millisecond {
			t.Errorf("waited %v after an answer", waited)
		}
	})
}

func TestRetryEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		s := f.session(f.service(patient))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		s.Begin()
		if err := s.Retry(ctx, errDown); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Retry = %v", err)
		}
	})
}

func TestANewCredentialEndsTheBackOff(t *testing.T) {
	tests := map[string]func(t *testing.T, s *Session, rotate func()){
		"during the wait": func(t *testing.T, s *Session, rotate func()) {
			time.AfterFunc(time.Second, rotate)
			if waited := fail(t, s, errDenied); waited != time.Second {
				t.Errorf("waited %v", waited)
			}
		},
		"during the attempt": func(t *testing.T, s *Session, rotate func()) {
			s.Begin()
			rotate()
			if waited := timeRetry(t, s, errDenied); waited != 0 {
				t.Errorf("waited %v", waited)
			}
		},
		"between two polls": func(_ *testing.T, s *Session, rotate func()) {
			s.Begin()
			s.Answered()
			rotate()
		},
	}
	for name, change := range tests {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				token := newSecret(compile.TokenCredential, "token")
				f := newFixture(t, newSecret(compile.TrustCredential, "roots"), token)
				s := f.session(f.service(patient))
				change(t, s, token.rotate)
				// The server may be down yet, or not know the token yet.
				for n, start := 0, time.Now(); time.Since(start) < eagerTime; n++ {
					if waited := fail(t, s, []error{errDown, errDenied}[n%2]); waited < eagerDelay/2 || waited > eagerDelay {
						t.Fatalf("waited %v with a new token", waited)
					}
				}
				if waited := fail(t, s, errDown); waited <= eagerDelay {
					t.Errorf("still waited only %v once the token was old", waited)
				}
			})
		})
	}
}

func TestAnOldRotationEarnsOnePromptAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		token := newSecret(compile.TokenCredential, "token")
		f := newFixture(t, token)
		s := f.session(f.service(patient))
		s.Begin()
		s.Answered()
		token.rotate()
		time.Sleep(time.Hour)
		if waited := timeRetry(t, s, errDenied); waited != 0 {
			t.Errorf("waited %v", waited)
		}
		f.wantLockouts()
		if waited := fail(t, s, errDown); waited <= eagerDelay {
			t.Errorf("waited only %v", waited)
		}
	})
}

func TestAClusterThatComesDuringTheAttemptIsNotMisjudged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		s := f.session(f.service(patient))
		s.Begin()
		f.secrets = []compile.Credential{newSecret(compile.TokenCredential, "token")}
		if waited := timeRetry(t, s, errDenied); waited != 0 {
			t.Errorf("waited %v", waited)
		}
		f.wantLockouts()
	})
}

func TestASupplierIsHurriedOnlyWhileItsSecretIsAwaited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		token := newSecret(compile.TokenCredential, "token")
		f := newFixture(t, token)
		plane, sds := f.session(f.service(viaCluster)), f.service(patient)
		// Its waits are to add up without passing the clock's range.
		sds.backOff.Max = sds.backOff.Base
		supplier, bystander := sds.Session("token"), sds.Session("other")
		defer supplier.Close()
		defer bystander.Close()
		wantHurried := func(when string, s *Session, want bool) {
			t.Helper()
			if waited := fail(t, s, errDown); (waited <= eagerDelay) != want {
				t.Errorf("%s, waited %v", when, waited)
			}
		}
		plane.Begin()
		time.AfterFunc(time.Minute, func() { plane.failed(errDenied) })
		if waited := fail(t, supplier, errDown); waited != time.Minute {
			t.Errorf("waited %v, want until the lock-out", waited)
		}
		wantHurried("in a lock-out", supplier, true)
		wantHurried("for another secret", bystander, false)
		plane.Answered()
		wantHurried("after the lock-out", supplier, false)

		token.set(false, time.Time{})
		time.Sleep(eagerTime)
		plane.Close()
		wantHurried("without a token, before any attempt needs it", supplier, true)
		token.rotate()
		time.Sleep(eagerTime)
		wantHurried("once it has come", supplier, false)
	})
}

func TestALockoutIsReportedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// A bubble's clock starts with the year 2000.
		token := newSecret(compile.TokenCredential, "token").set(true, time.Now().Add(time.Hour))
		f := newFixture(t, token)
		service := f.service(viaCluster)
		first, second := f.session(service), f.session(service)
		fail(t, first, errDown)
		f.wantLockouts()
		fail(t, first, errDenied)
		f.wantLockouts(`cluster "xds" rejected token "token" (expires at 2000-01-01T01:00:00Z) with gRPC status Unauthenticated`)

		time.Sleep(time.Hour)
		fail(t, first, errDenied)
		fail(t, second, errDenied)
		fail(t, second, errDown)
		f.wantGauges("credential.token.expiry 946688400", "credential.token.rejected 1", "credential_expiry 946688400", "locked_out 1")
		first.Answered()
		f.wantLockouts(`cluster "xds" rejected token "token" (expired at 2000-01-01T01:00:00Z) with gRPC status Unauthenticated`)
		second.Answered()
		f.wantLockouts()
		f.wantGauges("credential_expiry 0", "locked_out 0")
		if f.log.Count("locked out: ") != 1 || f.log.Count("no longer locked out") != 1 {
			t.Errorf("want the lock-out and the recovery once each in:\n%s", &f.log)
		}

		fail(t, first, errDenied)
		first.Close()
		f.wantGauges("credential_expiry 0", "locked_out 0")
		if f.log.Count("no longer locked out") != 1 {
			t.Error("closing was logged as a recovery")
		}
	})
}

// invoke makes a unary call, and returns how it ended.
func invoke(t *testing.T, service *Service) error {
	return service.Conn().Invoke(t.Context(), "/test.Test/Call", new(emptypb.Empty), new(emptypb.Empty))
}

func TestWhatALockoutBlames(t *testing.T) {
	past := time.Date(1999, 1, 1, 0, 0, 0, 0, time.UTC)
	token := func() *clusterSecret { return newSecret(compile.TokenCredential, "t") }
	certificate := func() *clusterSecret { return newSecret(compile.CertificateCredential, "c").set(true, past) }
	reply := func(code int) message.HandlerFunc {
		return func(req *message.Request) (*message.Response, error) {
			return message.LocalReply(req, code, "", ""), nil
		}
	}
	broken := func(cause error) message.HandlerFunc {
		return func(*message.Request) (*message.Response, error) {
			return nil, &message.UpstreamError{Reason: message.ConnectFailure, Err: opaque{cause}}
		}
	}
	alert := func(code tls.AlertError) message.HandlerFunc {
		return broken(&net.OpError{Op: "remote error", Err: code})
	}
	type secrets = []compile.Credential
	tests := []struct {
		name, metadata string
		secrets        secrets
		serve          message.HandlerFunc
		want           []string
	}{
		{"either credential", "", secrets{certificate(), token(), newSecret(compile.TrustCredential, "roots")}, reply(403), []string{
			`cluster "xds" rejected token "t" (expiry unknown) and certificate "c" (expired at 1999-01-01T00:00:00Z) with gRPC status PermissionDenied`}},
		{"the certificate alone", "", secrets{certificate(), token()}, alert(45), []string{
			`cluster "xds" rejected certificate "c" (expired at 1999-01-01T00:00:00Z) with TLS alert: expired certificate`}},
		{"none configured", "", nil, alert(116), []string{
			`cluster "xds" answered TLS alert: certificate required, and may want a credential that is not configured`}},
		{"a token that ran out", "", secrets{token().set(false, past)}, reply(401), []string{
			`cluster "xds" cannot be called without token "t" (expired at 1999-01-01T00:00:00Z)`}},
		{"a certificate that never came", "", secrets{certificate().set(false, time.Time{})}, broken(io.EOF), []string{
			`cluster "xds" cannot be called without certificate "c" (it has not arrived, or is empty or unusable)`}},
		{"initial_metadata", fmt.Sprintf(`initial_metadata {key: "a" value: "b"} initial_metadata {key: "x-jwt" value: %q}`, jwtExpiring(60)),
			nil, reply(401), []string{
				`cluster "xds" rejected token "initial_metadata x-jwt" (expired at 1970-01-01T00:01:00Z) with gRPC status Unauthenticated`}},
		{"an outage", "", secrets{token()}, reply(503), nil},
		{"an alert about versions", "", secrets{certificate()}, alert(70), nil},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			f := newFixture(t, tt.secrets...)
			f.serve = tt.serve
			service := f.service(viaCluster + tt.metadata)
			s := f.session(service)
			s.Begin()
			s.failed(fmt.Errorf("wrapped: %w", invoke(t, service)))
			f.wantLockouts(tt.want...)
		})
	}
}

// opaque words its cause differently, as the TLS transport does.
type opaque struct{ cause error }

func (opaque) Error() string   { return "the handshake failed" }
func (o opaque) Unwrap() error { return o.cause }

func TestHTTPRefusals(t *testing.T) {
	for code, want := range map[int][]string{
		401: {`cluster "xds" rejected token "t" (expiry unknown) with HTTP status 401`},
		403: {`cluster "xds" rejected token "t" (expiry unknown) with HTTP status 403`},
		500: nil,
	} {
		f := newFixture(t, newSecret(compile.TokenCredential, "t"))
		f.serve = func(*message.Request) (*message.Response, error) { return message.NewResponse(code), nil }
		service := f.HTTP(compiletest.NewResource(t).Scope(), "xds")
		s := f.session(service)
		s.Begin()
		_, err := service.Handler().RoundTrip(message.NewRequest(t.Context(), "POST", "xds", "/"))
		s.failed(err)
		f.wantLockouts(want...)
	}
}

func TestASilentServerEndsALockoutOnceTheCallHasStood(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, newSecret(compile.TokenCredential, "t"))
		const connectTime = time.Minute
		f.serve = func(req *message.Request) (*message.Response, error) {
			time.Sleep(connectTime)
			_, _ = req.Body.Next()
			<-req.Context().Done()
			return nil, req.Err()
		}
		service := f.service(viaCluster)
		s := f.session(service)
		fail(t, s, errDenied)
		s.Begin()
		go func() { _ = invoke(t, service) }()
		time.Sleep(connectTime + acceptanceTime - time.Millisecond)
		if len(f.Lockouts()) != 1 {
			t.Error("the lock-out ended before the call had stood")
		}
		time.Sleep(2 * time.Millisecond)
		f.wantLockouts()
	})
}

func TestAServerThatQuotesTheTokenIsRedacted(t *testing.T) {
	f := newFixture(t)
	f.serve = func(req *message.Request) (*message.Response, error) {
		req.Header.SetField(message.Field{Name: "authorization", Value: "Bearer injected-token", Secrecy: message.Credential})
		return message.LocalReply(req, 401, "bad: injected-token, "+req.Header.Get("x-key"), ""), nil
	}
	err := invoke(t, f.service(viaCluster+`initial_metadata {key: "x-key" value: "configured-token"}`))
	if status.Code(err) != codes.Unauthenticated || !strings.HasSuffix(err.Error(), "bad: [redacted], [redacted]") {
		t.Errorf("the call ended in %v", err)
	}
}

func TestATokenInPlaintextMetadataEarnsAWarning(t *testing.T) {
	for target, want := range map[string]int{"plane.test:443": 1, "127.0.0.1:443": 0} {
		_, resource := newFixture(t).compile(google(target) + `initial_metadata {key: "authorization" value: "Bearer abc"}`)
		if notes := resource.Notes(); len(notes) != want {
			t.Errorf("%s: notes = %v", target, notes)
		}
	}
}
