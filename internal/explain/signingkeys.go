package explain

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	loginv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/oauth2/v3"
	"google.golang.org/protobuf/proto"
)

// signingKeys returns a stand-in in PEM for each secret, by name, that a login signs JWTs with.
func signingKeys(bootstrap *bootstrapv3.Bootstrap) (map[string]string, error) {
	algorithms := make(map[string]string)
	visit(bootstrap, func(msg proto.Message) {
		if login, ok := msg.(*loginv3.OAuth2Config); ok && login.GetAuthType() == loginv3.OAuth2Config_PRIVATE_KEY_JWT {
			algorithms[login.GetCredentials().GetTokenSecret().GetName()] = login.GetPrivateKeyJwtConfig().GetSigningAlgorithm().String()
		}
	})
	keys := make(map[string]string)
	for name, algorithm := range algorithms {
		key, err := generateKey(algorithm)
		if err != nil {
			return nil, err
		}
		der, err := x509.MarshalPKCS8PrivateKey(key)
		if err != nil {
			return nil, err
		}
		keys[name] = string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
	}
	return keys, nil
}

func generateKey(algorithm string) (crypto.Signer, error) {
	if curve, ok := map[string]elliptic.Curve{"ES256": elliptic.P256(), "ES384": elliptic.P384(), "ES512": elliptic.P521()}[algorithm]; ok {
		return ecdsa.GenerateKey(curve, rand.Reader)
	}
	return rsa.GenerateKey(rand.Reader, 2048)
}
