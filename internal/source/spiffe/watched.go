package spiffe

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/jwtbundle"
	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/source"
)

// Each message of a stream holds all that the workload may have, so what one leaves out is gone.

func planCertificate(c source.Context, cfg *secretsv1.SpiffeCertificate) source.Plan {
	id := compileID(c.Field("id"), cfg.GetId())
	pick := func(given *workloadapi.X509Context) (*source.Value, error) {
		var others []string
		for _, svid := range given.SVIDs {
			if id.IsZero() || svid.ID == id {
				return certificate(svid, given.Bundles)
			}
			others = append(others, svid.ID.String())
		}
		return nil, source.Gone(fmt.Errorf("the Workload API gives this process %q and not %s; register that, or change id", others, id))
	}
	return source.Plan{Gives: source.Certificate, HasRoots: true, Follow: compileEndpoint(c, cfg.GetSocket()).follow(stream{identities: pick})}
}

// certificate carries the roots of the SVID's own domain alone, since a plain bundle would let a
// federated domain vouch for any name.
func certificate(svid *x509svid.SVID, bundles *x509bundle.Set) (*source.Value, error) {
	own, ok := bundles.Get(svid.ID.TrustDomain())
	if !ok || own.Empty() {
		return nil, fmt.Errorf("the Workload API sent %s without its trust domain's bundle", svid.ID)
	}
	pair := &tls.Certificate{PrivateKey: svid.PrivateKey, Leaf: svid.Certificates[0]}
	for _, cert := range svid.Certificates {
		pair.Certificate = append(pair.Certificate, cert.Raw)
	}
	return source.NewCertificate(pair, own.X509Authorities())
}

func planBundle(c source.Context, cfg *secretsv1.SpiffeBundle) source.Plan {
	domain := compileDomain(c.Field("trust_domain"), cfg.GetTrustDomain())
	pick := func(set *x509bundle.Set) (*source.Value, error) {
		if domain.IsZero() {
			return everyDomain(set)
		}
		bundle, ok := set.Get(domain)
		if !ok || bundle.Empty() {
			return nil, lacks(domain, "roots")
		}
		return source.NewBundle(bundle.X509Authorities())
	}
	return source.Plan{Gives: source.Bundle, Follow: compileEndpoint(c, cfg.GetSocket()).follow(stream{roots: pick})}
}

func everyDomain(set *x509bundle.Set) (*source.Value, error) {
	domains := make(map[string][]*x509.Certificate)
	for _, bundle := range set.Bundles() {
		if !bundle.Empty() {
			domains[bundle.TrustDomain().Name()] = bundle.X509Authorities()
		}
	}
	if len(domains) == 0 {
		return nil, source.Gone(errors.New("the Workload API gives this process no roots"))
	}
	return source.NewTrustDomains(domains)
}

func planJWKS(c source.Context, cfg *secretsv1.SpiffeJwtBundle) source.Plan {
	domain := compileDomain(c.Field("trust_domain"), cfg.GetTrustDomain())
	if cfg.GetTrustDomain() == "" {
		c.Field("trust_domain").Fail("no trust domain is given", "name the one whose tokens the keys are to verify")
	}
	pick := func(set *jwtbundle.Set) (*source.Value, error) {
		bundle, ok := set.Get(domain)
		if !ok || bundle.Empty() {
			return nil, lacks(domain, "JWT keys")
		}
		// This leaves out "use": "jwt-svid", for which many verifiers would skip a key.
		keys, err := bundle.Marshal()
		return source.NewText(string(keys), time.Time{}), err
	}
	return source.Plan{Gives: source.Text, Follow: compileEndpoint(c, cfg.GetSocket()).follow(stream{keys: pick})}
}

func lacks(domain spiffeid.TrustDomain, what string) error {
	return source.Gone(fmt.Errorf("the Workload API gives this process no %s of %s; check trust_domain, or federate the workload with it", what, domain))
}
